"""What a policy would have achieved in the states of a log's test period."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from morec_jax.data.log import PAD
from morec_jax.evaluation.metrics import Estimate, within_range
from morec_jax.evaluation.off_policy.estimators import (
    LEAST_OVERLAP,
    Support,
    Terms,
    UserBootstrap,
    estimates,
    including,
    interval,
    ratio,
)
from morec_jax.evaluation.off_policy.memory import Memory
from morec_jax.evaluation.off_policy.response import ResponseModel
from morec_jax.evaluation.off_policy.retention_effect import Labels, RetentionModel
from morec_jax.evaluation.off_policy.session_value import SessionValue
from morec_jax.evaluation.off_policy.timeline import Timeline
from morec_jax.evaluation.off_policy.weights import Choices, Contender, inverse_exposure
from morec_jax.inference.policy import Policy

FEWEST_USERS = 20
FEWEST_SESSIONS, FEWEST_CLICKS = 50, 200  # to fit Q
CEILING = 0.25  # doubly robust weights are clipped at this times the root of the number of rows

# Allowances for what resampling cannot see.
UNCHECKED_ERROR = 0.2  # the judge's relative error where no logged row corrects it
CONFOUNDING = 0.05  # the relative error that estimated propensities leave
LASTING_SHARE = 0.5  # of a change over several steps: the states that it leads to are not logged

Figures = dict[tuple[str, str], Estimate]  # by metric and estimator


@dataclass
class Judgement:
    """A policy's estimates, and why any are missing."""

    choices: Choices
    predictions: list[dict[str, np.ndarray]]  # the judge's, for each draw
    weight: np.ndarray  # [rows]
    attention: np.ndarray  # [rows] of the slots that the policy gives the item, over the logged one
    support: Support
    figures: Figures = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)


def refusal(timeline: Timeline) -> str:
    """Why this log supports no estimate for any policy, or nothing."""
    clicks = timeline.click[timeline.rows]
    users = len(np.unique(timeline.user[timeline.rows]))
    if not timeline.statistics.has_negatives or (len(clicks) and clicks.all()):
        part = "the period" if timeline.statistics.has_negatives else "the run's log"
        return f"{part} holds only what users chose, not what they were shown and passed over"
    if users < FEWEST_USERS:
        return f"the period has {users} user(s), and at least {FEWEST_USERS} are needed"
    if not clicks.any() or not timeline.click[timeline.past].any():
        return "there is no click in the period, or none before it"
    return ""


class OffPolicyEvaluation:
    """The judges, fitted once for any number of policies. Ask `refusal` first."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        rows = timeline.rows
        self._memory, self._bootstrap = Memory(timeline), UserBootstrap(timeline.judged)
        self._total = partial(self._bootstrap.sums, user=timeline.user[rows])
        self.response = ResponseModel(timeline, self._memory)
        self._outcomes = {name: outcome[rows] for name, outcome in timeline.outcomes.items()}
        self._fitted = self.response.predict(timeline.events.item[rows])
        self._inverse_exposure = inverse_exposure(timeline, self._memory)
        self.ceiling = CEILING * float(np.sqrt(len(rows)))
        self.estimated_share = float(np.isnan(timeline.events.propensity[rows]).mean())

        self.refusals: dict[str, str] = {}
        self.sessions: SessionValue | None = None
        self.retention: RetentionModel | None = None
        if timeline.builder.config.split == "leave_one_out":
            reason = "a leave_one_out split holds out no whole sessions"
            self.refusals = dict.fromkeys(("session_return", "retention_effect"), reason)
            return
        sessions = SessionValue(timeline, self._memory, self._bootstrap, self._fitted)
        if sessions.count < FEWEST_SESSIONS or self._outcomes["ctr"].sum() < FEWEST_CLICKS:
            self.refusals["session_return"] = (
                f"it needs {FEWEST_SESSIONS} sessions and {FEWEST_CLICKS} clicks in the period"
            )
        else:
            self.sessions = sessions
        labels = Labels.of(timeline)
        if labels.refusal:
            self.refusals["retention_effect"] = labels.refusal
        else:
            self.retention = RetentionModel(timeline, self.response, self._bootstrap, labels)

    def contender(self, policy: Policy) -> Contender:
        return Contender(policy, self.timeline, self._memory)

    @cached_property
    def logged(self) -> dict[str, Estimate]:
        """What the logging policy achieved."""
        means = {name: self._mean(outcome) for name, outcome in self._outcomes.items()}
        if self.sessions:
            means["session_return"] = self.sessions.logged
        return {name: interval(mean) for name, mean in means.items()}

    def judge(self, choices: Choices) -> Judgement:
        # A logged item speaks for all of the policy's slots, by the ratio of their attention.
        attention, chance = self.response.attention, choices.chances.sum(1)
        moved = choices.chances @ attention / attention[self.timeline.slot[self.timeline.rows]]
        weight, shown = chance * self._inverse_exposure, np.mean(choices.items != PAD, 0)
        judgement = Judgement(
            choices,
            [self.response.predict(items) for items in choices.items],
            weight,
            np.divide(moved, chance, out=np.ones(len(chance)), where=chance > 0),
            Support.of(weight, np.minimum(weight, self.ceiling), shown),
        )
        if judgement.support.refusal():
            return judgement
        if reason := Support.of(weight, weight, shown).refusal(LEAST_OVERLAP):
            judgement.refusals["IPS or SNIPS"] = reason
        trust = {name: self._one_step(judgement, name) for name in self._outcomes}
        if self.sessions:
            self._session_return(judgement, self.sessions, trust)
        if self.retention:
            clicks = judgement.predictions[0]["ctr"]
            effect = self.retention.effect(choices.items[0], clicks, trust["ctr"])
            effect = including(effect, LASTING_SHARE * effect.value)
            judgement.figures["retention_effect", "dm"] = effect
        return judgement

    def within(
        self, judgement: Judgement, logged: np.ndarray, chosen: np.ndarray
    ) -> tuple[Estimate | None, Estimate | None]:
        """The logged reward of some `logged` rows [rows], and the doubly robust reward of some
        `chosen` items [draws, rows]; None where the log cannot support one."""
        terms = self.terms(judgement, "reward", logged, chosen)
        support = Support.of(terms.weight, terms.clipped, terms.shown)
        mean = interval(self._mean(self._outcomes["reward"], logged)) if logged.any() else None
        if support.refusal():
            return mean, None
        robust = estimates(terms, self._total)["dr"]
        doubt = self._doubt("reward", support, robust[0])
        return mean, within_range("reward", interval(robust, doubt))

    def terms(
        self,
        judgement: Judgement,
        name: str,
        logged: np.ndarray | bool = True,
        chosen: np.ndarray | bool = True,
    ) -> Terms:
        predicted = np.stack([prediction[name] for prediction in judgement.predictions])
        shown, weight = (judgement.choices.items != PAD) & chosen, judgement.weight * logged
        return Terms(
            self._outcomes[name] * judgement.attention,
            self._fitted[name] * judgement.attention,
            np.mean(predicted * shown, 0),
            shown.mean(0),
            weight,
            np.minimum(weight, self.ceiling),
        )

    def _mean(self, values: np.ndarray, within: np.ndarray | bool = True) -> np.ndarray:
        count = np.ones(len(values)) * within
        return ratio(*self._total(np.column_stack([values * count, count])).T)

    def _one_step(self, judgement: Judgement, name: str) -> np.ndarray:
        """Adds an outcome's figures. Returns the factor [replicates] that corrects the judge."""
        terms, logged = self.terms(judgement, name), self._mean(self._outcomes[name])
        replicates = estimates(terms, self._total)
        unclipped = Support.of(terms.weight, terms.weight, terms.shown)
        supports = dict.fromkeys(("dm", "dr"), judgement.support)
        if not unclipped.refusal(LEAST_OVERLAP):
            supports = dict.fromkeys(("ips", "snips"), unclipped) | supports
        for metric, baseline, limited in (
            (name, 0, partial(within_range, name)),
            (f"{name}_difference", logged, partial(_at_least, least=-self.logged[name].high)),
        ):
            found = {
                key: interval(
                    replicates[key] - baseline, self._doubt(name, one, replicates[key][0])
                )
                for key, one in supports.items()
            }
            # Resampling sees neither the judge's error, nor rows that the log could not hold.
            found["dm"] = including(found["dm"], *found["dr"])
            if "ips" in found:
                found["ips"] = including(found["ips"], found["snips"].value)
            judgement.figures |= {(metric, key): limited(found[key]) for key in found}
        return np.nan_to_num(ratio(replicates["dr"], replicates["dm"]), nan=1).clip(0.01)

    def _session_return(
        self, judgement: Judgement, sessions: SessionValue, trust: dict[str, np.ndarray]
    ) -> None:
        predicted, scale = {}, {}
        for name in ("reward", "ctr"):
            predicted[name] = np.mean([one[name] for one in judgement.predictions], 0)
            # Q is fitted to this period, so it already corrects what the judge misses on all rows.
            usual = ratio(self._mean(self._fitted[name]), self._mean(self._outcomes[name]))
            scale[name] = trust[name] * np.nan_to_num(usual, nan=1)
        values = sessions.of(judgement.choices.items, predicted, scale)
        if np.isnan(values[0]):
            judgement.refusals["session_return"] = "fitted Q evaluation does not converge"
            return
        size = len(self.timeline.rows) / sessions.count
        doubt = size * self._doubt("reward", judgement.support, values[0] / size)
        change = values - sessions.logged
        lasting = LASTING_SHARE * change[0]
        judgement.figures["session_return", "fqe"] = within_range(
            "session_return", including(interval(values, doubt), sessions.logged[0] + lasting)
        )
        judgement.figures["session_return_difference", "fqe"] = including(
            interval(change, doubt), lasting
        )

    def _doubt(self, name: str, support: Support, value: float) -> float:
        """The allowance for bias, plus three typical outcomes: rare ones may never be drawn."""
        outcome = self._outcomes[name].astype(np.float64)
        typical = float(outcome @ outcome / max(outcome.sum(), 1e-9))
        bias = UNCHECKED_ERROR * (1 - support.checked_share) + CONFOUNDING * self.estimated_share
        return bias * abs(value) + 3 * typical / support.effective_sample_size


def _at_least(estimate: Estimate, least: float) -> Estimate:
    return Estimate(*(max(bound, float(least)) for bound in estimate))
