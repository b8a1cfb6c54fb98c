"""The paper's actor and critics without the encoder, against d3rlpy's CQL of the same sizes."""

import importlib.util
from pathlib import Path

import flax.linen as nn

from benchmarks import updates
from benchmarks.measure import Row, in_subprocess
from benchmarks.workload import CATALOGS, Workload, generated_log
from morec_jax.models.base import State, get_item_lookup
from morec_jax.models.drl_morec_paper import SlateSAC
from morec_jax.types import Array, Batch, CatalogArrays, Lookups, Metrics, Obs, Rows


class HeadsOnly(SlateSAC):
    """The state is the last item's embedding. It still draws ten slots and updates item rows."""

    @nn.nowrap
    def get_state_lookups(self, obs: Obs, catalog: CatalogArrays) -> Lookups:
        return {"state": get_item_lookup(obs.history[:, -1], catalog)}

    def _encode_with_metrics(
        self, obs: Obs, rows: Rows, catalog: CatalogArrays
    ) -> tuple[State, Metrics]:
        return State(rows["state"], obs.topics), {}

    def compute_losses(self, batch: Batch, rows: Rows, targets: Array) -> tuple[Metrics, Metrics]:
        terms, metrics = super().compute_losses(batch, rows, targets)
        del terms["response"]  # d3rlpy has no such head; XLA removes the unused computation
        return terms, metrics


def _ours(log: Path) -> Row:
    # With one-step returns most transitions bootstrap, as all of d3rlpy's do.
    full = Workload.of(log, "drl_morec_paper", graph=False, n_step=1)
    return updates.measure(Workload(HeadsOnly(full.model.config, full.model.spec), full.pipeline))


def _d3rlpy() -> Row:
    from benchmarks.peers import d3rlpy_cql

    return d3rlpy_cql.measure()


def run(folder: Path) -> list[Row]:
    rows = [{"implementation": "morec", **in_subprocess(_ours, generated_log(CATALOGS[0], folder))}]
    if importlib.util.find_spec("d3rlpy"):
        rows.append({"implementation": "d3rlpy", **in_subprocess(_d3rlpy)})
    return rows
