"""A bank and its partners, made up, with 80% of the bank's customers at each partner."""

import numpy as np
import pandas as pd

import hedgerow as hr

LAX = {"allow_few_columns": True}


def customers(n=600, seed=0, strength=1.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=["income", "age", "calls", "spend"])
    frame.insert(0, "id", np.arange(n))
    frame["plan"] = rng.choice(list("abcde"), n, p=[0.4, 0.3, 0.2, 0.095, 0.005])
    odds = frame.income + strength * (frame.calls + (frame.plan == "b")) - 1
    frame["bad"] = (rng.random(n) < 1 / (1 + np.exp(-odds))).astype(int)
    frame["recent"] = rng.random(n) < 0.4
    frame.loc[rng.random(n) < 0.1, "spend"] = np.nan
    return frame.round(3)


def tables(frame, own=("income", "age", "bad")):
    telco = frame[frame.id % 5 > 0].drop_duplicates("id")[["id", "calls", "spend", "plan"]]
    return {"bank": frame[["id", *own]], "telco": telco.sample(frac=1, random_state=0)}


def common(frame):
    return frame[frame.id % 5 > 0]


def loans(n=500, seed=0):
    """One to four for each customer, which differ in `income`."""
    frame, rng = customers(n, seed), np.random.default_rng(seed + 1)
    frame = frame.loc[frame.index.repeat(rng.integers(1, 5, n))].sample(frac=1, random_state=0)
    return frame.assign(income=frame.income + rng.normal(0, 0.3, len(frame))).reset_index(drop=True)


def sites(frame, **options):
    return hr.simulate(tables(frame), id="id", **options)


def revealed(view):
    """The shared values that a party has learnt, by what they are."""
    found = {}
    for event in view:
        if type(event.content).__name__ == "Revealed":
            found.setdefault(event.content.what, []).append(event.content.values)
    return found


def own(view, name):
    steps = (event.content for event in view if event.step == "own")
    return [content[1] for content in steps if type(content) is tuple and content[0] == name]
