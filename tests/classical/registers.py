"""A made-up register with a confounded treatment, and blanks that are missing at random."""

import sys
from itertools import pairwise

import numpy as np
import pandas as pd

import hedgerow as hr

STUDY = {"label": ["amount", "case", "days"], "event": "died", "treatment": "treated"}
TERMS = "age + marker + smoker + ward + treated"
EFFECTS = {"age": 0.4, "marker": 0.5, "smoker": 0.6, "wardnorth": 0.4, "wardwest": -0.3}
EFFECTS["treated"] = 0.5


def register(n=1200, seed=0):
    """With no blanks. Every outcome has the coefficients `EFFECTS`."""
    rng = np.random.default_rng(seed)

    def chance(score):
        return (rng.logistic(size=n) < score).astype(int)

    age = rng.normal(size=n)
    marker, smoker = 0.6 * age + 0.8 * rng.normal(size=n), chance(0.5 * age - 0.5)
    wards = np.argmax(np.outer(age, [0, 0.5, -0.4]) + rng.gumbel(size=(n, 3)), axis=1)
    treated = chance(0.5 * age + 0.3 * marker + 0.5 * smoker - 0.4)
    score = [*EFFECTS.values()] @ np.array([age, marker, smoker, wards == 1, wards == 2, treated])
    ends, stops = rng.exponential(300 * np.exp(-score)), rng.uniform(0, 600, n)
    return pd.DataFrame(
        {
            "age": age,
            "marker": marker,
            "smoker": smoker,
            "ward": np.array(["east", "north", "west"])[wards],
            "treated": treated,
            "amount": score + rng.normal(size=n),
            "case": chance(score - 0.7),
            "days": np.minimum(ends, stops),
            "died": (ends < stops).astype(int),
        }
    ).round(5)


def with_blanks(frame, outcome, seed=0):
    """About a fifth of three columns, more often in the old and where the outcome is high."""
    rng, y = np.random.default_rng([seed, 1]), frame[outcome]
    score = 0.5 * frame.age + 0.7 * (y - y.mean()) / y.std() - 1.6
    names = ["marker", "smoker", "ward"]
    return frame.assign(**{n: frame[n].mask(rng.logistic(size=len(y)) < score) for n in names})


def sites_of(frame, **rules):
    edges = np.array([0, 0.2, 0.5, 1]) * len(frame)
    return hr.simulate([frame[int(a) : int(b)] for a, b in pairwise(edges)], **rules)


if __name__ == "__main__":
    tables = {y: with_blanks(register(), y) for y in ("amount", "case", "died")}
    tables["whole"] = register()
    pd.concat(tables, names=["table"]).reset_index(level=0).to_csv(sys.stdout, index=False)
