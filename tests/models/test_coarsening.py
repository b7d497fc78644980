from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hedgerow as hr
from hedgerow.models.trees import coarsening
from hedgerow.models.trees.binning import Bins
from hedgerow.models.trees.candidates import Layout
from hedgerow.models.trees.coarsening import MOST_HALVINGS, BinCoarsening
from hedgerow.models.trees.histogram import HistogramBuilder, Partition
from tests.helpers import cut, scatter

N_CODES = [255, 254, 200, 131, 255, 77, 40, 17, 2, 1, 255, 100]
IS_TEXT = [n == 40 for n in N_CODES]
BINS = [Bins((0.0,) * (n - 1), bool(place % 2 == 0)) for place, n in enumerate(N_CODES)]


def levels(key):
    rng, places = np.random.default_rng(0), range(len(BINS))
    layout = Layout(BINS, IS_TEXT, [int(place == 2) for place in places], list(places)[::-1])
    columns, order = np.arange(len(BINS)) != 4, rng.permutation(layout.category_slots)[None]
    cuts = BinCoarsening(layout, columns, order, [10], np.uint64(key))
    for halvings in range(MOST_HALVINGS + 1):
        cuts.coarsen(halvings)
        yield cuts


@pytest.mark.parametrize("n_rows", [100, 1000])  # few rows take another path
@pytest.mark.parametrize("key", range(4))
def test_each_candidate_sums_the_rows_that_its_split_sends_left(key, n_rows):
    rng, root = np.random.default_rng(key), np.zeros(1, np.int64)
    sizes = [bins.n_codes + bins.has_missing for bins in BINS]
    codes = rng.integers(sizes, size=(n_rows, len(BINS))).astype(np.uint8)
    pairs = rng.integers(1000, size=(1, n_rows))
    above = None
    for cuts in levels(key):
        candidates, builder = cuts.level.candidates, HistogramBuilder(codes, cuts.full.layout.sizes)
        slots = cuts.level.bins or builder.finest
        histograms = np.empty((1, slots.n_slots + 1), np.int64)
        builder.build(
            pairs, Partition(np.arange(n_rows, dtype="u4"), 1), root, histograms, root, slots
        )
        if above:
            assert_array_equal(slots.merge(*above, root), histograms)
        above = slots, histograms

        every = np.arange(len(candidates))
        splits = cuts.full.splits(cuts.in_full(every), 0 * every, every < 0)
        goes_left = np.take_along_axis(splits.goes_left, codes.T[splits.column], axis=1)
        sums = candidates.left_sums(histograms, root, root, every[None].astype(np.uint32))
        assert_array_equal(sums[0], goes_left @ pairs[0])
    assert (candidates.layout.sizes - 2).tolist() == [15, 15, 12, 16, 15, 9, 39, 16, 1, 0, 254, 12]


def test_every_cut_is_used_in_some_round():
    used = set()
    for key in range(300):
        *_, cuts = levels(key)
        used.update(cuts.in_full(np.arange(len(cuts.level.candidates))).tolist())
    assert used == set(range(len(cuts.full)))


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((3000, 24)), columns=list(ascii_lowercase[:24]))
    y = 10 * np.sin(np.pi * X.x * X.w) + 20 * (X.v - 0.5) ** 2 + 5 * (X.u > 0.3)
    return X.assign(e=X.e.where(X.f > 0.2), word=rng.choice(list("pqr"), 3000), y=y)


def test_coarsened_trees_do_not_depend_on_the_sites(frame):
    digests = {
        hr.BoostingRegressor(4).fit(sites, "y").model_.digest()
        for sites in (frame, scatter(frame), cut(frame.sort_values("x"), 30, 400))
    }
    assert len(digests) == 1


@pytest.mark.slow
def test_coarsening_saves_traffic_and_keeps_accuracy(frame, monkeypatch):
    def trained():
        """Means over seeds, since one seed's error varies by 3%."""
        models = [hr.BoostingRegressor(40, random_state=n).fit(frame[:2000], "y") for n in range(6)]
        figures = [(m.cost_["bytes_sent"], m.evaluate(frame[2000:])["rmse"]) for m in models]
        return np.mean(figures, axis=0)

    traffic, error = trained()
    monkeypatch.setattr(coarsening, "N_SPARED", 99)
    full_traffic, full_error = trained()
    assert traffic < 0.55 * full_traffic
    assert error < 1.05 * full_error


@pytest.mark.parametrize("strategy", ["joint", "cyclic"])
def test_a_resumed_job_spares_the_same_columns(frame, strategy, tmp_path):
    def interrupt(done, _total):
        if done == 2:
            raise KeyboardInterrupt

    sites, model = scatter(frame, 2), hr.BoostingRegressor(4, strategy=strategy)
    whole = model.fit(sites, "y").model_.digest()
    with pytest.raises(KeyboardInterrupt):
        model.fit(sites, "y", checkpoint=tmp_path / "state", progress=interrupt)
    assert (
        model.fit(sites, "y", checkpoint=tmp_path / "state", resume=True).model_.digest() == whole
    )
