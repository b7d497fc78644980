from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import hedgerow as hr
from hedgerow.crypto.keystream import Keystream, fresh_key
from hedgerow.data.read import read_table
from hedgerow.models.vertical.two_party import Buckets
from hedgerow.privacy.boundaries import private_boundaries
from hedgerow.privacy.budget import Limits
from hedgerow.vertical.columns import choose_features
from hedgerow.vertical.twoparty import buckets, following
from tests.helpers import patients
from tests.twoparty.eavesdropping import overheard
from tests.vertical.parties import divide, small, tables

FRAME = patients(n=400)


def noisy(epsilon=4, n_estimators=3, **parameters):
    return small(n_estimators=n_estimators, protocol="buckets", epsilon=epsilon, **parameters)


def noised(frame, n_buckets=4, **terms):
    table = read_table(frame)
    features = choose_features(table, {name: table[name].kind for name in table.names}, 256, 10)
    return buckets.NoisedColumns(features, table, n_buckets, Buckets(**terms), fresh_key())


def test_boundaries_are_near_the_quantiles():
    keys = np.sort(np.random.default_rng(0).integers(2**30, 2**30 + 2**24, 30_000))
    found = private_boundaries(keys, 0, 2**32, 15, 0.5, Keystream())
    assert np.searchsorted(keys, found) == pytest.approx(np.arange(1, 15) * 2000, abs=800)
    assert private_boundaries(keys[:0], 7, 7, 4, 1, Keystream()) == [7, 7, 7]


def test_one_row_barely_changes_where_a_boundary_falls():
    stream, tables = Keystream(), np.array([[1, 1, 1, 1, 2], [1, 1, 1, 2, 2]])

    def log_ratio(epsilon):
        draws = [
            [private_boundaries(keys, 1, 2, 2, epsilon, stream) == [2] for _ in range(1500)]
            for keys in tables
        ]
        low = np.sum(np.logical_not(draws), axis=1) + 1
        return abs(np.log(low[0] / low[1]))

    assert log_ratio(1) < 1 and log_ratio(0.01) < 0.25 < 1 < log_ratio(8)


@pytest.mark.parametrize("mechanism", ["response", "distance"])
def test_what_is_sent_tells_values_apart_by_at_most_epsilon(mechanism):
    values = np.arange(30_000) % 3
    frame = pd.DataFrame(
        {"x": np.array([1, 5, np.nan])[values], "t": np.array(["a", "b", None])[values]}
    )

    def loss(epsilon):
        sent = noised(frame, epsilon=epsilon, mechanism=mechanism).noised
        counts = [[np.bincount(its[values == v], minlength=4) for v in range(3)] for its in sent]
        return np.ptp(np.log(np.add(counts, 0.5)), axis=1).max(axis=1)

    assert (loss(1) < 1.1).all() and (loss(4) > 1.1).all()


def test_accuracy_rises_with_epsilon_to_that_of_pooled_training():
    train, test = patients(n=1500), patients(n=2000, seed=1)
    own = {"bank": train[["age", "y"]], "telco": train.drop(columns=["age", "y"])}
    sites = hr.simulate({name: its.assign(id=its.index) for name, its in own.items()}, id="id")
    low, high = (noisy(e, 20).fit(sites, "y").open().evaluate(test)["auc"] for e in (0.05, 40))
    pooled = small(n_estimators=20).fit(train, "y").evaluate(test)["auc"]
    assert low + 0.04 < high == pytest.approx(pooled, abs=0.025)


def test_buckets_are_sent_once_and_epsilon_is_reported():
    with overheard() as heard:
        model = noisy(2).fit(divide(FRAME, 3), "y")
    assert [type(m).__name__ for m in heard["bank"]] == ["Blinded"] * 4 + ["Noised"] * 2
    details = model.model_.overview.details
    assert details["epsilon_per_column"] == 2
    assert details["epsilon_per_row"] == {"telco": 4, "shop": 4}


def test_a_resumed_run_repeats_its_noise_and_a_new_one_pays_again(tmp_path):
    releases = []

    def release(*arguments, original=buckets.NoisedColumns):
        releases.append((columns := original(*arguments)).noised)
        return columns

    def stop(*_):
        raise KeyboardInterrupt

    def fit(own, **options):
        sites = hr.simulate(own, id="id", folder=tmp_path / "sites")
        noisy(1).fit(sites, "y", checkpoint=tmp_path / "checkpoint", **options)
        return [entry.cost for entry in sites.vaults["telco"].ledger.entries()]

    own, cost = tables(FRAME), 3 * (2 * norm.ppf(np.e / (1 + np.e))) ** 2
    with patch.object(following.buckets, "NoisedColumns", release):
        with pytest.raises(KeyboardInterrupt):
            fit(own, progress=stop)
        with pytest.raises(hr.DataError, match="have changed"):
            fit(own | {"telco": own["telco"][1:]}, resume=True)
        assert fit(own | {"telco": own["telco"][::-1]}, resume=True) == pytest.approx([cost])
        assert fit(own) == pytest.approx([cost, cost])
    first, resumed, new = releases
    assert (first == resumed).all() and (first != new).mean() > 0.5


def test_a_bad_label_costs_a_partner_nothing():
    sites = divide(FRAME.assign(y="yes"))
    with pytest.raises(hr.DataError, match="only one class"):
        noisy().fit(sites, "y")
    assert not sites.vaults["telco"].ledger.entries()


def test_a_spent_budget_stops_the_release():
    limits = Limits(budget=14, required=False)
    sites = divide(FRAME, policy=hr.Policy(strategies=("buckets",), privacy=limits))
    noisy(1).fit(sites, "y")
    with overheard() as heard, pytest.raises(hr.PolicyError, match="privacy budget"):
        noisy(1).fit(sites, "y")
    assert not heard.of("bank", "Noised")
