"""An epoch of RecBole's GRU4Rec, with its default loss and our model's sizes."""

import os
import time
from pathlib import Path

import pandas as pd
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender import GRU4Rec
from recbole.trainer import Trainer

from benchmarks.measure import Row
from morec_jax.registry import create_config


class NumPy2Config(Config):
    def compatibility_settings(self) -> None:
        """RecBole would set aliases here that NumPy 2 lacks, and that this model never reads."""


def measure(events: pd.DataFrame, folder: Path) -> Row:
    os.chdir(folder)  # RecBole writes logs where it runs
    Path("atomic").mkdir()
    header = ["user_id:token", "item_id:token", "timestamp:float"]
    events = events.assign(timestamp=range(len(events)))  # exact in RecBole's float32
    events.to_csv("atomic/atomic.inter", sep="\t", index=False, header=header)
    defaults = create_config("gru4rec").get_settings()
    config = NumPy2Config(
        GRU4Rec,
        "atomic",
        config_dict={
            "data_path": ".",
            "load_col": {"inter": list(events)},
            "embedding_size": defaults["width"],
            "hidden_size": defaults["width"],
            "MAX_ITEM_LIST_LENGTH": defaults["history_length"],
            "train_batch_size": defaults["batch_size"],
            "train_neg_sample_args": None,
        },
    )
    examples, *_ = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, GRU4Rec(config, examples.dataset).to(config["device"]))
    seconds = []
    for epoch in range(2):
        started = time.perf_counter()
        trainer._train_epoch(examples, epoch)
        seconds.append(time.perf_counter() - started)
    return {"examples": len(examples.dataset), "epoch_s": min(seconds)}
