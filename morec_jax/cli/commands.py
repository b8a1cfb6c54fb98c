"""The flags and the entry point of each command."""

# Loaded on first use, so that `--help` imports neither JAX nor NumPy.
__lazy_modules__ = [
    "morec_jax.data.store.event_store",
    "morec_jax.online.export",
    "morec_jax.runtime",
    "morec_jax.training",
    "morec_jax.training.finetune",
]

from collections.abc import Callable
from typing import Any, NamedTuple

import morec_jax as morec
from morec_jax.cli.flags import Flags
from morec_jax.cli.output import print_comparison, print_csv, print_results
from morec_jax.config import take_fields
from morec_jax.data.options import DataOptions
from morec_jax.data.store.event_store import needing_extra
from morec_jax.errors import InputError
from morec_jax.interrupts import Saved, stop_signals
from morec_jax.online.export import export
from morec_jax.options import (
    LOG_DAYS,
    LOG_USERS,
    READING_OPTIONS,
    CompareOptions,
    FinetuneOptions,
    ServeOptions,
    StoreOptions,
)
from morec_jax.registry import DEFAULT_MODEL, create_config, get_setting_fields, list_models
from morec_jax.runtime import disable_gpu_preallocation
from morec_jax.simulation.worlds import WORLDS
from morec_jax.training import hosts
from morec_jax.training.finetune import finetune


class Command(NamedTuple):
    declare: Callable[[Flags], None]
    run: Callable[..., None]  # its docstring is the summary in `--help`


def _declare_prepare(flags: Flags) -> None:
    flags.add_log(required=True)
    flags.add("out", str, "Folder for the prepared log.", required=True)
    flags.add_fields(DataOptions)


def _run_prepare(**given: Any) -> None:
    """Check a log and store it ready for training."""
    with stop_signals():
        morec.prepare(**given)
    print(f"Prepared {given['out']}.")


def _declare_ingest(flags: Flags) -> None:
    flags.add("store", str, "The event store's directory, created if needed.", required=True)
    flags.add("data", str, "Events: a file or a directory of parts.")
    flags.add("items", str, "A table of item_id and features.")
    flags.add("users", str, "A table of user_id and features.")
    flags.add_fields(DataOptions, READING_OPTIONS)
    flags.add_fields(StoreOptions, ("kafka", "topic", "kafka_config"))


def _run_ingest(store: str, data: str | None = None, **given: Any) -> None:
    """Add events, items and users to an event store."""
    if data is None and not given.keys() & {"items", "users"}:
        raise InputError("Give at least one of --data, --items and --users.")
    connection = take_fields(given, StoreOptions)
    with morec.EventStore(store, **connection) as event_store:
        new_count = event_store.append(data, **given)
        print(f"Added {new_count:,} new event(s); {store} has {event_store.event_count:,}.")


def _declare_train(flags: Flags) -> None:
    flags.add_log(required=False)
    flags.add("out", str, "The run folder. The same command again resumes.", required=True)
    help = f"One of {', '.join(list_models())}. A model changes some of the defaults below."
    flags.add("model", str, help, DEFAULT_MODEL)
    flags.add("evaluate", bool, "End with an evaluation on the test period.", True)
    flags.add("profile", bool, "Write a JAX trace of some updates into the run folder.", False)
    flags.add("distributed", bool, "Train on several hosts, found by Slurm or the TPU pod.", False)
    flags.add("coordinator", str, "Train on several hosts: the first one's host:port.")
    flags.add("num_processes", int, "With --coordinator: the number of hosts.")
    flags.add("process_id", int, "With --coordinator: this host's number, from 0.")
    flags.add_settings(skip=("model",))
    flags.add_fields(DataOptions)


def _run_train(evaluate: bool = True, distributed: bool = False, **given: Any) -> None:
    """Train a model into a run folder, and evaluate it."""
    # Refuse a bad setting before JAX loads.
    create_config(**{name: given[name] for name in given.keys() & get_setting_fields().keys()})
    cluster = [given.pop(name, None) for name in ("coordinator", "num_processes", "process_id")]
    if distributed or cluster != [None] * 3:
        hosts.join(*cluster)
    try:
        with stop_signals():
            trained = morec.train(evaluate=False, **given)
    except BaseException as error:
        if not isinstance(error, Saved):
            hosts.abandon()
        raise
    if evaluate and hosts.is_first():
        print_results(morec.evaluate(trained))


def _declare_evaluate(flags: Flags) -> None:
    flags.add_run()
    flags.add("step", str, "The checkpoint: best (on validation), latest, or a kept step.", "best")
    flags.add("retention_weight", float, "Judge this setting of the dial, not the run's default.")
    flags.add("out", str, "Output directory. Default: the run, or RUN/newer_log with --data.")
    help = (
        "A newer log to judge on: a file, a folder of parts, or a prepared folder. It is read as "
        "the run's log was, unless you give --format or another of the DataOptions."
    )
    flags.add("data", str, help)
    flags.add("users", str, "With --data: a table of user_id and features, for new users.")
    flags.add("items", str, "With --data: a table of item_id and features, for new items.")
    flags.add_fields(DataOptions)


def _run_evaluate(**given: Any) -> None:
    """Judge a run on its test period or a newer log; writes results.csv and report.html."""
    print_results(morec.evaluate(**given))


def _declare_recommend(flags: Flags) -> None:
    flags.add_run()
    flags.add("user_ids", list, "Users, separated by commas.", required=True)
    flags.add("k", int, "Items in each slate.", 10)
    flags.add("at", str, "Time of the request. Default: just after the log's last event.")
    flags.add("sample", bool, "Draw from the policy; otherwise take its best items.", True)
    flags.add(
        "retention_weight", float, "From engagement (0) to retention (1). Default: the run's."
    )
    flags.add("candidates", list, "Choose only among these items, separated by commas.")
    flags.add("exclude_seen", bool, "Skip a user's past items. Default: if the log seldom repeats.")
    flags.add("seed", int, "Makes the draws repeatable.")
    flags.add("explain", bool, "With rl_rec: then list the past items that it weighed.", False)


def _run_recommend(run: str, explain: bool = False, **given: Any) -> None:
    """Print slates for users, as CSV."""
    recommender = morec.Recommender.load(run)
    reasons = recommender.explain(given["user_ids"], given.get("at")) if explain else None
    print_csv(recommender.recommend(**given))
    if reasons is not None:
        print()
        print_csv(reasons)


def _declare_serve(flags: Flags) -> None:
    flags.add_run()
    flags.add_fields(ServeOptions)


def _run_serve(run: str, **given: Any) -> None:
    """Serve slates over HTTP, and record feedback."""
    options = ServeOptions(**given)
    disable_gpu_preallocation()
    # Python 3.12 ignores `__lazy_modules__`, and the other commands must run without this extra.
    with needing_extra("serve"):
        from morec_jax.online.server import serve
    serve(run, options)


def _declare_finetune(flags: Flags) -> None:
    flags.add_run()
    flags.add_fields(FinetuneOptions)


def _run_finetune(run: str, **given: Any) -> None:
    """Keep learning from the feedback that `morec serve` records."""
    options = FinetuneOptions(**given)  # validated before JAX loads
    disable_gpu_preallocation()
    finetune(run, options)


def _declare_export(flags: Flags) -> None:
    flags.add_run()
    flags.add("out", str, "A new CSV file.", required=True)
    flags.add("unanswered", bool, "Include served items that got no feedback, as unclicked.", False)
    flags.add_fields(StoreOptions)


def _run_export(run: str, out: str, unanswered: bool = False, **given: Any) -> None:
    """Write the served traffic as an event log, with its propensities."""
    export(run, out, unanswered, StoreOptions(**given))


def _declare_simulate(flags: Flags) -> None:
    flags.add("out", str, "A new folder for events.csv, items.csv and users.csv.", required=True)
    flags.add("world", str, f"One of {', '.join(WORLDS)}.", "quality")
    flags.add("users", int, "Users.", LOG_USERS)
    flags.add("days", int, "Days.", LOG_DAYS)
    flags.add("seed", int, "Draws the users and their behaviour.", 0)


def _run_simulate(out: str, **given: Any) -> None:
    """Write a simulated log."""
    morec.simulate(**given).save(out)
    print(f"Wrote events.csv, items.csv and users.csv in {out}.")


def _declare_compare(flags: Flags) -> None:
    flags.add("out", str, "Folder for tables and a report. The same command resumes.", None, True)
    help = (
        "Repeat it for each row: a model, a reference policy, or name:setting=value,... "
        "The setting dial serves a trained model at another retention_weight."
    )
    flags.add("arm", tuple, help, required=True)
    flags.add_log(required=False)
    flags.add_fields(CompareOptions)
    flags.add_settings(skip=("model", "seed"))
    flags.add_fields(DataOptions)


def _run_compare(arm: list[str], **given: Any) -> None:
    """Compare models on a log, or in simulated A/B trials."""
    disable_gpu_preallocation()
    print_comparison(morec.compare(arm, **given))


COMMANDS = {
    "prepare": Command(_declare_prepare, _run_prepare),
    "ingest": Command(_declare_ingest, _run_ingest),
    "train": Command(_declare_train, _run_train),
    "evaluate": Command(_declare_evaluate, _run_evaluate),
    "recommend": Command(_declare_recommend, _run_recommend),
    "serve": Command(_declare_serve, _run_serve),
    "finetune": Command(_declare_finetune, _run_finetune),
    "export": Command(_declare_export, _run_export),
    "simulate": Command(_declare_simulate, _run_simulate),
    "compare": Command(_declare_compare, _run_compare),
}
