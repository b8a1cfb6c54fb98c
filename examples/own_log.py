"""From a DataFrame to slates: python examples/own_log.py [run folder]"""

import sys

import numpy as np
import pandas as pd

import morec_jax as morec

# Stands in for your log: one row per item shown. Each reader has a favourite section.
random = np.random.default_rng(0)
reader, article = random.integers(200, size=20_000), random.integers(90, size=20_000)
events = pd.DataFrame(
    {
        "user_id": reader,
        "item_id": article,
        "timestamp": pd.Timestamp("2024-03-01") + random.random(20_000) * pd.Timedelta(days=30),
        "click": random.random(20_000) < np.where(article % 3 == reader % 3, 0.6, 0.1),
    }
)
items = pd.DataFrame({"item_id": range(90), "category": ["news", "sport", "food"] * 30})

out = sys.argv[1] if len(sys.argv) > 1 else "runs/own_log"
run = morec.train(events, items=items, out=out, steps=300, evaluate=False)

results = morec.evaluate(run)  # also writes report.html
print(results.query("metric == 'ctr' and estimator in ('', 'dr')").round(3).to_string(index=False))

recommender = morec.Recommender.load(run)
print(recommender.recommend([0, 1], k=3, seed=0).merge(items).to_string(index=False))
