"""Made-up tables, ways to divide them among sites, and ways to listen in on a run."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.crypto.keys import new_signing_key
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.handshake import introduce_sites, meet_sites
from hedgerow.runtime.simulation import MemoryPipe

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the real data sets are absent")

LOSSES = ["logistic", "softmax", "squared_error", "huber", "poisson", "tweedie", "aft"]
FEATURES = ["age", "dose", "marker", "ward", "smoker", "admitted"]


def patients(loss="logistic", n=600, seed=0):
    """A column of every kind, and a label `y` (with `event`, for survival) that suits the loss."""
    rng = np.random.default_rng(seed)
    ward = rng.integers(5, size=n)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, n),
            "dose": rng.normal(size=n),
            "marker": np.where(rng.random(n) < 0.3, np.nan, rng.lognormal(size=n)),
            "ward": np.array(["east", "north", "south", "west", None], object)[ward],
            "smoker": rng.random(n) < 0.4,
            "admitted": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(900, size=n), "D"),
        }
    )
    risk = (frame.age - 55) / 30 + np.sin(2 * frame.dose) + frame.marker.isna() + ward % 2 - 0.7
    noisy = risk + rng.normal(scale=0.5, size=n)
    if loss == "aft":
        time, end_of_study = np.ceil(30 * np.exp(-noisy)), rng.integers(1, 120, n)
        return frame.assign(y=np.minimum(time, end_of_study), event=time <= end_of_study)
    labels = {
        "logistic": np.where(noisy > 0, "yes", "no"),
        "softmax": np.array(["low", "middle", "high"])[np.digitize(noisy, [-0.6, 0.6])],
        "squared_error": noisy,
        "huber": risk + rng.standard_t(2, n) / 2,
        "poisson": rng.poisson(np.exp(risk / 2)),
        "tweedie": rng.gamma(rng.poisson(np.exp(risk / 2)), 0.5),
    }
    return frame.assign(y=labels[loss])


def estimator(loss, n_estimators=5, max_depth=3, **parameters):
    if loss in ("logistic", "softmax"):
        return hr.BoostingClassifier(n_estimators, max_depth=max_depth, **parameters)
    return hr.BoostingRegressor(n_estimators, loss=loss, max_depth=max_depth, **parameters)


def fit(model, data, **roles):
    if getattr(model, "loss", None) == "aft":
        roles["event"] = "event"
    return model.fit(data, "y", **roles)


def outputs(model, rows):
    """A fitted estimator's most detailed predictions."""
    return model.predict_proba(rows) if hasattr(model, "classes_") else model.predict(rows)


def cut(frame, *edges):
    """Sites that hold consecutive runs of rows."""
    return hr.simulate([frame.iloc[a:b] for a, b in zip((0, *edges), (*edges, None), strict=True)])


def scatter(frame, n_sites=3, seed=0):
    """Sites that are dealt the rows at random."""
    shuffled = frame.sample(frac=1, random_state=seed)
    return hr.simulate([shuffled.iloc[site::n_sites] for site in range(n_sites)])


class NoPad:
    """Stands in for the keystream that hides a total from the coordinator."""

    draw = staticmethod(np.zeros)

    def __init__(self, _key):
        pass


class Wiretap:
    """Records every message that the coordinator of these sites sends and receives."""

    def __init__(self, sites):
        self.sent = {name: [] for name in sites.names}
        self.received = {name: [] for name in sites.names}
        connect = sites.connect

        @contextmanager
        def tapped(names, job):
            with connect(names, job) as pipes:
                yield {
                    n: _Tapped(pipe, self.sent[n], self.received[n]) for n, pipe in pipes.items()
                }

        sites.connect = tapped

    def everything(self):
        return b"".join(b"".join(log) for log in (*self.sent.values(), *self.received.values()))


class _Tapped:
    def __init__(self, pipe, sent, received):
        self._pipe, self._sent, self._received = pipe, sent, received

    def send(self, message):
        self._sent.append(message)
        self._pipe.send(message)

    def receive(self, limit):
        self._received.append(self._pipe.receive(limit))
        return self._received[-1]


def bodies(messages, kind=None):
    """Recorded messages as plain dictionaries, each with its kind under "type"."""
    decoded = (msgspec.msgpack.decode(message)[1] for message in messages)
    return [body for body in decoded if kind in (None, body["type"])]


def run_protocol(coordinate, serve, n_sites=3, introduce=introduce_sites):
    """After a real handshake, call `coordinate(channel)` and each `serve(number, channel)`.

    Returns the coordinator's result and the sites'.
    """
    keys = {f"site{number}": new_signing_key() for number in range(n_sites)}
    roster = {name: key.public_key() for name, key in keys.items()}
    ends = {name: MemoryPipe.pair() for name in keys}

    def site(number, name):
        channel = SiteChannel(ends[name][1], name)
        try:
            meet_sites(channel, keys[name], roster)
            return serve(number, channel)
        except Exception as error:
            channel.wire.abort(error)
            raise
        finally:
            ends[name][1].close()

    with ThreadPoolExecutor(n_sites) as pool:
        futures = [pool.submit(site, number, name) for number, name in enumerate(keys)]
        try:
            channel = CoordinatorChannel({name: near for name, (near, _) in ends.items()})
            introduce(channel)
            result = coordinate(channel)
        finally:
            for near, _ in ends.values():
                near.close()
    return result, [future.result() for future in futures]
