from unittest.mock import patch

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.data.encoding import encode_table
from hedgerow.data.read import read_table
from hedgerow.disclosure.bins import own_bins
from hedgerow.models.trees.binning import bin_rows
from hedgerow.models.trees.candidates import Layout, unpack
from hedgerow.models.trees.histogram import HistogramBuilder, Partition
from hedgerow.models.trees.newton import SplitSums, grow
from hedgerow.protocols.vertical.label_led.objective import Objective, sampling_probabilities
from hedgerow.studies.audit.vertical import matched_rows
from tests.helpers import outputs, patients
from tests.label_led.eavesdropping import observed
from tests.vertical.parties import divide, small, tables

FRAME = patients(n=400)
FLOOR = 10
BUCKETS = {"protocol": "buckets", "epsilon": 30}


def secureboost(loss="logistic", n_estimators=3, **parameters):
    return small(loss, n_estimators, protocol="secureboost", **parameters)


class PooledSource:
    """All the columns in one place, binned as pooled training bins them, with no shortcuts."""

    def __init__(self, features, table, pairs, sampled):
        encoded = encode_table(features, table)
        bins = [own_bins(f, column, 16, FLOOR) for f, column in zip(features, encoded, strict=True)]
        n = len(bins)
        self.layout = Layout(bins, [f.kind == "text" for f in features], [0] * n, range(n))
        self.columns, self.pairs = bin_rows(encoded, bins), pairs
        self.partition = Partition(np.flatnonzero(sampled).astype(np.uint32), 1)
        totals = self.histograms(pairs, np.zeros(1, int))[:, self.layout.category_slots]
        order = self.layout.order_categories(*unpack(totals))
        self.candidates = self.layout.candidates(np.ones(n, bool), order)

    def histograms(self, pairs, nodes):
        out = np.empty((len(nodes), self.layout.n_slots), np.int64)
        builder = HistogramBuilder(self.columns.T.copy(), self.layout.sizes)
        builder.build(pairs[None], self.partition, nodes, out, np.arange(len(nodes)))
        return out

    def split_sums(self, nodes, _):
        histograms, rows = self.histograms(self.pairs, nodes), np.arange(len(nodes))
        order = np.tile(np.arange(len(self.candidates), dtype=np.uint32), (len(nodes), 1))
        sums = self.candidates.left_sums(histograms, rows, 0 * rows, order)
        counts = self.histograms(np.ones_like(self.pairs), nodes)
        left = self.candidates.left_sums(counts, rows, 0 * rows, order)
        sums *= np.minimum(left, self.partition.sizes(nodes)[:, None] - left) >= FLOOR
        totals = np.column_stack(unpack(histograms[:, : self.layout.sizes[0]].sum(axis=1)))
        yield SplitSums(sums, 32, self.candidates.groups, totals, self.partition.sizes(nodes))

    def split(self, choices):
        nodes, places, larger = map(
            np.array, zip(*((n, min(p), b) for n, p, b in choices), strict=True)
        )
        self.partition.split(self.columns, nodes, self.candidates.splits(places, 0 * nodes, larger))


def grouping(leaf_of_row):
    return {frozenset(np.flatnonzero(leaf_of_row == leaf)) for leaf in set(leaf_of_row)}


@pytest.mark.parametrize(
    ("loss", "n_sites", "options"),
    [
        ("logistic", 2, {}),
        ("softmax", 3, {"n_estimators": 1}),
        ("squared_error", 2, {"subsample": 0.7}),
        ("poisson", 4, {}),
    ],
)
def test_trees_are_those_of_pooled_training_on_the_same_rounded_gradients(loss, n_sites, options):
    frame, grown = patients(loss, n=500), []
    sites = divide(frame, n_sites)

    def add_tree(objective, output, sample, growth, leaves, original=Objective.add_tree):
        grown.append((objective.params, sample, growth, leaves))
        return original(objective, output, sample, growth, leaves)

    model = secureboost(loss, share_first_tree=True, min_samples_leaf=FLOOR, **options)
    with (
        patch.object(Objective, "add_tree", add_tree),
        sites.observe("bank") as view,
        patch("hedgerow.protocols.vertical.label_led.secureboost.CHUNK_ROWS", 128),
    ):
        model.fit(sites, "y")
    assert len(grown) == 3 and model.site_importances_["telco"] > 0
    features, table = model.open().model_.features, read_table(frame).take(matched_rows(view))
    for params, sample, growth, leaves in grown:
        pooled = PooledSource(features, table, sample.pairs, sample.sampled)
        expected = grow(pooled, params, sample.steps[None])
        assert np.sort(growth.gains) == pytest.approx(np.sort(expected.gains), rel=1e-12)
        pooled_leaves = np.zeros((1, len(leaves)), np.uint32)
        pooled.partition.label(expected.shape.leaves, 0, pooled_leaves)
        assert grouping(leaves[sample.sampled]) == grouping(pooled_leaves[0, sample.sampled])


@pytest.mark.parametrize("loss", ["logistic", "softmax", "squared_error", "poisson"])
def test_it_is_as_accurate_as_pooled_training(loss):
    train, test = patients(loss, n=600), patients(loss, n=1000, seed=1)
    metric = "log_loss" if loss in ("logistic", "softmax") else "rmse"
    pooled = small(loss, 5).fit(train, "y").evaluate(test)[metric]
    model = secureboost(loss, 5, share_first_tree=True).fit(divide(train), "y")
    assert model.open().evaluate(test)[metric] < 1.03 * pooled


@pytest.mark.parametrize(
    "options", [{"share_first_tree": True}, BUCKETS], ids=["secure", "buckets"]
)
@pytest.mark.parametrize("loss", ["huber", "tweedie", "gamma"])
@pytest.mark.slow
def test_every_regression_loss_is_fitted_as_itself(loss, options):
    frame = patients("squared_error", n=400)
    frame["y"] = np.exp(frame.y / frame.y.std() / 2)
    model = secureboost("squared_error", 10).set_params(loss=loss, **options)
    opened = model.fit(sites := divide(frame), "y").open()
    pooled = small("squared_error", 10).set_params(loss=loss).fit(frame, "y")
    assert opened.model_.loss.name == loss
    assert opened.evaluate(frame)["rmse"] < 1.15 * pooled.evaluate(frame)["rmse"]
    assert model.predict(sites) == pytest.approx(opened.predict(frame), rel=2e-3, abs=2e-3)


def test_by_default_partners_hear_nothing_of_the_first_round():
    for shares, trees in [(False, [1]), (True, [0, 1])]:
        with observed(sites := divide(FRAME)) as heard:
            model = secureboost(n_estimators=2, share_first_tree=shares).fit(sites, "y")
        assert [start.tree for start in heard.of("telco", "NewTree")] == trees
        assert (1 in model.model_.overview.outline.trees[0]) == shares


def test_sampling_by_gradient_is_unbiased_and_favours_large_gradients():
    gradients = np.random.default_rng(0).standard_t(3, 50_000)
    trains = np.arange(50_000) % 10 > 0
    chances = sampling_probabilities(gradients, trains, 0.3)
    sampled = np.random.default_rng(1).random(50_000) < chances
    factors = sampled / np.where(sampled, chances, 1)
    assert sampled.sum() == pytest.approx(0.3 * trains.sum(), rel=0.05)
    assert not sampled[~trains].any() and sampled[trains & (abs(gradients) > 6)].all()
    assert factors @ abs(gradients) == pytest.approx(trains @ abs(gradients), rel=0.04)
    assert factors.sum() == pytest.approx(trains.sum(), rel=0.08)


def test_sampling_by_gradient_encrypts_fewer_rows_and_still_learns():
    model = secureboost(n_estimators=4, subsample=0.4, gradient_sampling=True)
    with observed(sites := divide(patients(n=800))) as heard:
        model.fit(sites, "y")
    sent = [len(message.ciphertexts) for message in heard.of("telco", "Gradients")]
    assert sent == pytest.approx([320] * 3, abs=80)
    assert model.open().evaluate(patients(seed=1))["auc"] > 0.85


def test_constraints_weights_and_early_stopping_reach_across_sites():
    frame = patients("squared_error", n=400).assign(w=np.arange(400) % 4)
    model = secureboost(
        "squared_error", 40, learning_rate=1, n_iter_no_change=2, monotonic_cst={"dose": 1}
    )
    model.set_params(max_features=0.7, trees_per_round=2, validation_fraction=0.3)
    model.fit(divide(frame, own=("y", "w")), "y", "w")
    assert model.n_iter_ == len(model.validation_losses_) - 2 < 38
    assert model.n_rows_ + model.validation_metrics_["rows"] == 300
    assert model.validation_metrics_["rmse"] < frame.y.std()
    curves = [model.open().predict(frame.assign(dose=dose)) for dose in np.linspace(-3, 3, 9)]
    assert np.diff(curves, axis=0).min() >= 0 < np.diff(curves, axis=0).max()


@pytest.mark.parametrize("options", [{}, {"protocol": "buckets", "epsilon": 4}])
@pytest.mark.parametrize("case", ["constant", "missing", "no columns", "label alone"])
@pytest.mark.slow
def test_a_site_with_nothing_to_offer_does_no_harm(case, options):
    own = tables(FRAME)
    if case == "label alone":
        own["bank"] = own["bank"][["id", "y"]]
    else:
        extra = {"constant": {"k": 1, "t": "same"}, "missing": {"k": np.nan}}.get(case, {})
        own["telco"] = own["telco"][["id"]].assign(**extra)
    sites = hr.simulate(own, id="id")
    assert secureboost().set_params(**options).fit(sites, "y").evaluate(sites)["auc"] > 0.65


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    def stop(done, _total):
        if done == 3:
            raise KeyboardInterrupt

    def new_sites(frame=FRAME):
        return divide(frame, folder=tmp_path / "sites")

    def fit(sites=None, **options):
        model = secureboost(n_estimators=5)
        return model.fit(sites or new_sites(), "y", checkpoint=tmp_path / "checkpoint", **options)

    expected = outputs(fit().open(), FRAME)
    with pytest.raises(KeyboardInterrupt):
        fit(progress=stop)
    with pytest.raises(hr.DataError, match="have changed"):
        fit(new_sites(FRAME.assign(dose=FRAME.dose + 1)), resume=True)
    with observed(sites := new_sites()) as heard:
        assert (outputs(fit(sites, resume=True).open(), FRAME) == expected).all()
    assert [start.tree for start in heard.of("telco", "NewTree")] == [3, 4]
    assert not list(tmp_path.rglob("unfinished-*"))
