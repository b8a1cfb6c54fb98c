"""d3rlpy's continuous CQL with the paper's layer sizes, on batches that are already made."""

from contextlib import redirect_stdout
from io import StringIO

import d3rlpy
import numpy as np
import torch

from benchmarks.measure import Row, time_calls

WIDTH, BATCH, UPDATES = 64, 256, 10


def measure() -> Row:
    random = np.random.default_rng(0)
    observations, actions = random.uniform(-1, 1, (2, 10_000, WIDTH)).astype(np.float32)
    rewards, ends = random.random(10_000), np.arange(10_000) % 5 == 4
    config = d3rlpy.algos.CQLConfig(
        actor_encoder_factory=d3rlpy.models.VectorEncoderFactory([WIDTH] * 2),
        critic_encoder_factory=d3rlpy.models.VectorEncoderFactory([WIDTH] * 3),
        batch_size=BATCH,
        n_action_samples=2,  # of three kinds: six actions in the log-sum-exp, as ours has
        alpha_learning_rate=0.0,  # a fixed conservative weight, as ours has
    )
    with redirect_stdout(StringIO()):
        dataset = d3rlpy.dataset.MDPDataset(observations, actions, rewards, ends)
        algorithm = config.create(device=torch.cuda.is_available())
        algorithm.build_with_dataset(dataset)
    batches = [dataset.sample_transition_batch(BATCH) for _ in range(UPDATES)]
    seconds = (
        time_calls(lambda: [algorithm.update(b) for b in batches], seconds=2).seconds / UPDATES
    )
    return {"ms": 1e3 * seconds, "transitions_per_s": BATCH / seconds}
