"""Made-up survival times of many shapes, and real ones."""

import numpy as np
import pandas as pd
from lifelines import datasets

from tests.helpers import REAL_DATA

FORMS = ["exact", "days", "months", "visits", "mixed", "calendar", "seconds", "entry", "zeros"]


def trial(form, n=900, seed=0, effect=0.7, shape=1.0, end=4.0):
    """With a number `x` and a flag `treated`, times `y`, `event` and perhaps `entry`."""
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=n), rng.random(n) < 0.5
    times = (rng.exponential(size=n) * np.exp(-0.5 * x - effect * treated)) ** (1 / shape) * 2
    ends = rng.uniform(0, end, n)
    y, visits = np.minimum(times, ends), np.ceil(np.minimum(times, ends) * 2)
    frame = pd.DataFrame({"x": x, "treated": treated, "y": y, "event": times <= ends})
    if form == "entry":
        frame = frame.assign(entry=60 + rng.uniform(0, 2, n), y=60 + y)
        return frame[frame.entry < frame.y]
    forms = {
        "exact": y,
        "days": np.floor(y * 365),
        "months": np.ceil(y * 12) / 12,
        "visits": visits * 0.37,
        "mixed": np.where(rng.random(n) < 0.6, visits / 2, y),
        "calendar": 1995 + y,
        "seconds": 1.7e9 + 1000 * y,
        "zeros": np.where(y < 0.03, 0, y),
    }
    return frame.assign(y=forms[form])


def two_peaks(n=900, seed=0, effect=0.7):
    """A hazard that is nearly all in two short spells."""
    frame = trial("exact", n, seed, effect)
    return frame.assign(y=np.interp(frame.y, [0, 0.05, 0.8, 0.9, 4], [0, 10, 10.5, 40, 41]))


def real(name):
    """As numbers, with times `y`, `event` and perhaps `entry`."""

    def named(frame, time, event, drop=(), **entry):
        frame = frame.drop(columns=list(drop)).dropna()
        frame = frame.rename(columns={time: "y", event: "event"} | entry)
        return pd.get_dummies(frame, drop_first=True).astype(float)

    if name.startswith("flchain"):
        frame = pd.read_parquet(REAL_DATA / "flchain.parquet")
        frame = named(frame, "futime", "death", ["chapter", "creatinine"])
        aged = frame.assign(entry=frame.age, y=frame.age + frame.y / 365.25).drop(columns="age")
        return {
            "flchain": frame,
            "flchain by age": aged[aged.entry < aged.y],
            "flchain in whole years": frame.assign(y=np.ceil(frame.y / 365.25)),
        }[name]
    if name == "dd":
        kept = ["un_continent_name", "regime", "start_year", "duration", "observed"]
        return named(datasets.load_dd()[kept], "duration", "observed")
    if name == "recur":
        return named(datasets.load_recur(), "TIME1", "CENSOR", ["ID", "EVENT"], TIME0="entry")
    if name == "lung":
        return named(datasets.load_lung(), "time", "status", ["inst", "meal.cal"])
    if name == "rossi":
        return named(datasets.load_rossi(), "week", "arrest")
    assert name == "gbsg2"
    return named(datasets.load_gbsg2(), "time", "cens")


def roles(frame):
    return {"event": "event"} | ({"entry": "entry"} if "entry" in frame else {})


def late_treatment(seed, n=1000, effect=0.0):
    """A treatment that is commoner in later years, with everyone censored on one date."""
    rng = np.random.default_rng(seed)
    began = rng.uniform(0, 10, n)
    treated = rng.random(n) < 1 / (1 + np.exp(5 - began))
    times = rng.exponential(50, n) * np.exp(-effect * treated)
    y = np.minimum(times, 10 - began)
    return pd.DataFrame({"treated": treated, "y": y, "event": times <= 10 - began})
