"""A bank, and partners that lack some of its customers."""

import numpy as np
import pandas as pd

import hedgerow as hr

BANK = ["income", "region"]
GROUPS = {"bills": ["late", "spend", "plan"], "usage": ["calls", "data", "roams"]}
TELCO = [name for group in GROUPS.values() for name in group]
SHOP = ["basket", "visits", "returns"]
CONSENT = hr.Policy(actions=("train", "predict"), allow_reasons=True)


def customers(n=800, seed=0, label="binary"):
    rng = np.random.default_rng(seed)
    numbers = ["income", "spend", "calls", "data", "roams", *SHOP]
    frame = pd.DataFrame(rng.normal(size=(n, len(numbers))), columns=numbers).assign(
        region=rng.choice(["north", "south", "west"], n),
        plan=rng.choice(["basic", "plus", "max"], n),
        late=rng.random(n) < 0.4,
        id=np.arange(n),
    )
    risk = frame.eval("late - income + spend * (income > 0) + (calls + roams - data) / 1.5")
    risk += (frame.plan == "max") * 1.0 - (frame.region == "west") + frame[SHOP].sum(axis=1) / 2
    risk += rng.logistic(size=n) / 2
    frame.loc[rng.random(n) < 0.1, "data"] = np.nan
    labels = {
        "binary": np.where(risk > 0.5, "yes", "no"),
        "classes": np.array(["low", "middle", "high"])[np.digitize(risk, [-0.5, 1.5])],
        "amount": 1000 + 300 * risk,
        "count": rng.poisson(np.exp(risk / 3)),
    }
    return frame.assign(y=labels[label])


def tables(frame, n_sites=2, own=BANK):
    """The telco lacks every fifth customer."""
    telco = frame[frame.id % 5 > 0].sample(frac=1, random_state=0)
    by_site = {"bank": frame[["id", *own, "y"]], "telco": telco[["id", *TELCO]]}
    return by_site | ({"shop": frame[["id", *SHOP]]} if n_sites == 3 else {})


def sites(frame, n_sites=2, groups=None, own=BANK, **options):
    if groups:
        options["study"] = {"telco": hr.Study(id="id", reasons=groups)}
    return hr.simulate(tables(frame, n_sites, own), id="id", **options)
