"""Horizontal trees whose splits are chosen on secret shares."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss

import hedgerow as hr
from hedgerow.disclosure.floor import effective_rows
from hedgerow.errors import ProtocolError
from hedgerow.federation.channel import CoordinatorChannel
from hedgerow.models.trees.binning import Bins
from hedgerow.models.trees.candidates import Layout
from hedgerow.models.trees.cuts import NO_CUT, CutSampler
from hedgerow.models.trees.thresholds import Cuts
from hedgerow.mpc.engine import Revealed
from hedgerow.protocols.horizontal.job import Counted
from hedgerow.protocols.horizontal.setup.features import SortCategories
from hedgerow.protocols.horizontal.trees import sealed_splits
from hedgerow.protocols.horizontal.trees.sealed_splits import (
    WINNERS,
    Divide,
    Grown,
    Terms,
    Trial,
    Winners,
)
from tests.deployment.consortium import hedgerow
from tests.helpers import LOSSES, NoPad, estimator, fit, outputs, patients, scatter

sealed = partial(estimator, protocol="sealed")
slow = pytest.mark.slow


def ruled(frames, coordinator=None, **policy):
    sites = hr.simulate(dict(zip("abc", frames, strict=False)), policy=hr.Policy(**policy))
    for site in sites.sites.values():
        site.coordinating_site = coordinator
    return sites


def dealt(frame, n_sites=3):
    return [frame.iloc[site::n_sites] for site in range(n_sites)]


def with_group(rows, n=600):
    """The label stands out in these rows, which are the lowest in `x`."""
    rng = np.random.default_rng(0)
    is_in = np.isin(np.arange(n), rows)
    x = np.where(is_in, 0, rng.integers(1, 6, n))
    return pd.DataFrame({"x": x, "y": 10.0 * is_in + rng.normal(size=n) + x})


def leaves_of(model, frame):
    """A single tree's leaf for each row, known by its value."""
    return frame.groupby(model.predict(frame))


@slow
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_learns_as_much_as_joint_training(loss):
    sites = scatter(patients(loss, 1500))
    options = {"learning_rate": 0.4, "validation_fraction": 0.3, "max_depth": 2}
    joint, ours = (
        fit(make(loss, 4, **options), sites).validation_losses_ for make in (estimator, sealed)
    )
    assert ours[0] == pytest.approx(joint[0], abs=0.02)
    # Over seeds, four shallow trees on random cuts gain 0.8 to 1.15 times as much.
    assert joint[0] - ours[-1] > 0.7 * (joint[0] - joint[-1])


@slow
def test_probabilities_are_as_good_as_those_of_pooled_scikit_learn():
    train, test = (patients(n=n, seed=n).drop(columns="admitted") for n in (3000, 5000))
    X, new = (f.drop(columns="y").astype({"ward": "category"}) for f in (train, test))
    boosting = {"learning_rate": 0.4, "max_depth": 3}
    forest = {"max_depth": 5, "min_samples_leaf": 20}
    for ours, theirs, encode in [
        (
            hr.BoostingClassifier(10, protocol="sealed", **boosting),
            HistGradientBoostingClassifier(max_iter=10, l2_regularization=1, **boosting),
            lambda frame: frame,
        ),
        (
            hr.ForestClassifier(20, protocol="sealed", **forest),
            RandomForestClassifier(20, random_state=0, **forest),
            lambda frame: frame.assign(ward=frame.ward.cat.codes),
        ),
    ]:
        chances = ours.fit(scatter(train), "y").predict_proba(test)
        pooled = theirs.fit(encode(X), train.y).predict_proba(encode(new))
        assert log_loss(test.y, chances) < 1.1 * log_loss(test.y, pooled)
        assert chances[:, 1].mean() == pytest.approx(pooled[:, 1].mean(), abs=0.015)


@slow
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (partial(hr.TreeClassifier, class_weight="balanced"), "softmax"),
        (hr.TreeClassifier, "logistic"),
        (hr.TreeRegressor, "poisson"),
        (partial(hr.ForestRegressor, 6), "squared_error"),
        (partial(hr.ForestRegressor, 6, extra_trees=True), "squared_error"),
    ],
)
def test_forests_and_single_trees_fit_as_well_as_joint_ones(make, loss):
    frame = patients(loss, 2000)
    joint, ours = (
        make(max_depth=4, protocol=protocol).fit(scatter(frame), "y").score(frame, "y")
        for protocol in (None, "sealed")
    )
    assert ours > joint - 0.05


def test_a_rare_flag_and_a_rare_category_are_found():
    rng, n = np.random.default_rng(0), 10_000
    frame = pd.DataFrame({"x": rng.normal(size=n), "flag": np.arange(n) < 30})
    frame["ward"] = np.where(np.arange(n) >= n - 30, "rare", rng.choice(list("abcdefgh"), n))
    frame["y"] = 8.0 * frame.flag - 6 * (frame.ward == "rare") + rng.normal(size=n)
    model = sealed("squared_error", 1, 2, learning_rate=1).fit(scatter(frame), "y")
    predicted = model.predict(frame)
    assert predicted[:30].mean() > 7 and predicted[-30:].mean() < -5


@pytest.mark.parametrize("l2", [0, 1000, 100_000])
def test_a_small_group_is_found_under_any_ridge(l2):
    frame = with_group(range(30), 1200).assign(x=lambda f: f.x > 0, z=lambda f: f.index % 60)
    model = sealed("squared_error", 1, 1, l2_regularization=l2).fit(scatter(frame), "y")
    assert sorted(model.model_.trees[0].rows) == [30, 1170, 1200]


@slow
def test_monotone_constraints_hold_with_subsamples_and_parallel_trees():
    frame = patients("squared_error", 1200)
    options = {"subsample": 0.7, "max_features": 0.8, "trees_per_round": 2, "learning_rate": 0.5}
    model = sealed("squared_error", 3, monotonic_cst={"dose": -1, "age": 1}, **options)
    model.fit(scatter(frame), "y")
    for name, sign, grid in ("dose", -1, np.linspace(-3, 3, 25)), ("age", 1, range(20, 90, 3)):
        curves = np.array([model.predict(frame[:100].assign(**{name: at})) for at in grid])
        assert (sign * np.diff(curves, axis=0) >= 0).all()
    assert np.ptp(curves, axis=0).mean() > 0.5


def test_sums_too_wide_for_the_split_finder_are_truncated(monkeypatch):
    ranked = sealed_splits.Scoring.ranked
    scale = np.array([1, 2**17, 2**17])
    monkeypatch.setattr(sealed_splits.Scoring, "ranked", lambda *given: ranked(*given) * scale)
    frame = with_group(range(100))
    model = hr.TreeClassifier(max_depth=1, protocol="sealed")
    model.fit(scatter(frame.assign(y=frame.x > 3)), "y")
    assert (model.predict(frame) == (frame.x > 3)).all()


def test_candidates_narrow_to_what_a_node_leaves_open():
    bins = [Bins(tuple(range(200)), False), Bins((0.5,), True), Bins((0.5, 1.5, 2.5), False)]
    sampler = CutSampler(Layout(bins, [False, False, True], [0] * 3, range(3)), 1, 0)
    sampler.descend(np.array([0]), Cuts(*np.array([[0], [0], [5], [0]])))
    left, right = sampler.draw(np.array([1, 2]), np.ones((2, 3), bool), 8)
    others = {(1, 0, 0, False), (1, 0, 0, True), (1, 0, -1, True)}
    others |= {(2, 0, k, False) for k in range(3)} | {(2, k, k, False) for k in range(4)}
    tried = [set(zip(*Cuts.unpacked(cuts[cuts != NO_CUT]), strict=True)) for cuts in (left, right)]
    assert tried[0] == others | {(0, 0, rank, False) for rank in range(5)}
    ranks = sorted(rank for _, _, rank, _ in tried[1] - others)
    assert len(ranks) == 8 and 6 <= ranks[0] < 31 and 175 <= ranks[-1] < 200


# The floor


@pytest.mark.parametrize("min_leaf", [60, 61])
def test_no_total_of_too_few_rows_is_ever_taken(min_leaf):
    sites = scatter(with_group(range(60)))
    with sites.observe() as view:
        sealed("squared_error", 1, 1, min_samples_leaf=min_leaf).fit(sites, "y")
    (left,) = totals_after(view, Winners)[0]
    assert left[0, 0] == 60 if min_leaf == 60 else 61 <= left[0, 0] <= 539


@pytest.mark.parametrize("heavy", [1, 30])
def test_a_leaf_needs_the_floor_in_effective_rows(heavy):
    frame = with_group(range(90), 3000).assign(w=1.0)
    frame.loc[0, "w"] = heavy  # 90 rows then count as 14
    frame.loc[100:, "w"] = np.resize([0.8, 1.2], 2900)
    # Every bin has the floor, and it takes two splits to set the group apart.
    frame = frame.assign(x=(frame.x == 0) | (frame.index > 2500), z=(frame.index < 1500))
    model = sealed("squared_error", 1, 2).fit(ruled(dealt(frame)), "y", sample_weight="w")
    sizes = [effective_rows(w.sum(), (w**2).sum()) for _, w in leaves_of(model, frame).w]
    assert min(sizes) >= 20
    assert (90 in leaves_of(model, frame).size().values) == (heavy == 1)


def test_a_winner_that_fails_the_floor_does_not_stall_the_tree():
    at = np.arange(3000)
    frame = pd.DataFrame({"flag": at < 22, "other": at % 4 < 2, "w": 1.0})
    # 20.4 effective rows: enough for a bin, but not for the check on shares, which rounds down.
    frame.loc[:21, "w"] = np.resize([0.78, 1.38], 22)
    frame["y"] = 30.0 * frame.flag + frame.other
    sites = ruled(dealt(frame))
    with sites.observe() as view:
        model = sealed("squared_error", 1, 1).fit(sites, "y", sample_weight="w")
    assert sorted(leaves_of(model, frame).size()) == [1500, 1500]
    assert [r.values.tolist() for r in view.messages(Revealed)] == [[3], [2]]


@pytest.mark.parametrize("coordinator", [None, "a"])
@pytest.mark.parametrize("own", [19, 20])
def test_each_of_two_sites_has_the_floor_in_every_leaf(own, coordinator):
    frame = with_group([*range(own), *range(300, 360)])
    sites = ruled([frame[:300], frame[300:]], coordinator, min_sites=2)
    with sites.observe() as view, pytest.warns(UserWarning, match="needs 20 rows at each"):
        model = sealed("squared_error", 1, 1).fit(sites, "y")
    assert view.messages(Terms)[0].shareholder == ("b" if coordinator else "a")
    assert (own + 60 in leaves_of(model, frame).size().values) == (own == 20)
    for rows in frame[:300], frame[300:]:
        assert len(sizes := leaves_of(model, rows).size()) == 2 and sizes.min() >= 20


def test_two_sites_need_consent_and_rows_at_each():
    frame = with_group(range(100))
    with pytest.raises(hr.PolicyError, match="min_sites = 2"):
        sealed("squared_error").fit(ruled(dealt(frame, 2), "a"), "y")
    with pytest.raises(hr.PolicyError, match="40 rows at each of two sites"):
        sealed("squared_error").fit(ruled([frame[:39], frame[39:]], "a", min_sites=2), "y")
    with pytest.raises(hr.PolicyError, match="Each tree's sample must have at least 40"):
        sealed("squared_error", subsample=0.4).fit(
            ruled([frame[:50], frame[50:]], min_sites=2), "y"
        )
    with pytest.raises(hr.PolicyError, match="allow_coordinating_site"):
        sealed("squared_error").fit(ruled(dealt(frame), "a"), "y")


def test_rows_of_no_weight_do_not_count_at_one_of_two_sites():
    """The other site could take its own rows off the set-up's totals, and read the one left."""
    frame = with_group(range(100)).assign(w=lambda f: 1.0 * (f.index >= 99))
    sites = ruled([frame[:100], frame[100:]], min_sites=2)
    with sites.observe() as view, pytest.raises(hr.PolicyError, match="The training set must"):
        sealed("squared_error").fit(sites, "y", sample_weight="w")
    assert not view.messages(Counted)


@pytest.mark.parametrize("others", [19, 20])
def test_a_coordinating_sites_rows_do_not_count(others):
    group = [*range(80), *range(200, 200 + others)]
    frame = with_group(group).assign(x=lambda f: f.index.isin([*group, *range(500, 600)]))
    frame["z"] = frame.index >= 400
    sites = ruled([frame[:200], frame[200:400], frame[400:]], "a", allow_coordinating_site=True)
    model = sealed("squared_error", 1, 2).fit(sites, "y")
    assert leaves_of(model, frame[200:]).size().min() >= 20
    assert (len(group) in leaves_of(model, frame).size().values) == (others == 20)


# What is revealed


def totals_after(view, kind):
    starts = [at for at, event in enumerate(view) if isinstance(event.content, kind)]
    return [next(e.content for e in view[at:] if e.step == "total") for at in starts]


def test_only_winners_and_node_totals_are_revealed():
    frame = patients()
    sites = scatter(frame)
    first, second, _ = sites.names
    with sites.observe() as view, sites.observe(first) as holder, sites.observe(second) as other:
        model = sealed("logistic", 1, 2).fit(sites, "y")
    for party in view, holder:
        opened = [(r.what, r.values.tolist()) for r in party.messages(Revealed)]
        assert opened == [(WINNERS, w.places.tolist()) for w in view.messages(Winners)]
    assert not other.messages(Revealed)

    shapes = [[np.shape(part) for part in total] for total in view.totals()]
    (root, children), statistics = (
        (t.cuts.shape[1] + 1 for t in view.messages(Trial)),
        [(1, 2), (1, 0), (2,)],
    )
    assert shapes == [
        [(2,)],  # the weight, and the labels' sum
        [(3,)],  # the gradients' size, the Hessians and the weight
        statistics,  # the first two again, no categories, and the validation loss
        statistics,
        [(1, 4), (1, root, 3)],  # the root's totals, and shares
        [(1, 3)],  # the left of its split
        [(2, 4), (2, children, 3)],
        [(2, 3)],
        [(4, 3), *statistics],  # the leaves
    ]
    rows = model.model_.trees[0].rows
    assert sorted(totals_after(view, Trial)[1][0][:, 0]) == sorted(rows[1:3])


@pytest.mark.parametrize("protected", [True, False], ids=["protected", "control"])
def test_the_coordinator_cannot_read_a_histogram(protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(sealed_splits, "Keystream", lambda: NoMask)
    frame = patients()[["age", "y"]]
    sites = scatter(frame)
    with sites.observe() as view:
        model = sealed("logistic", 1, 1).fit(sites, "y")
    # It knows what each candidate is. Low bits alone would do, if the mask left any.
    counts = totals_after(view, Trial)[0][1][0, :-1, 0] % 1024
    cumulative = set(frame.age.value_counts().sort_index().cumsum())
    assert len(counts) > 15 and model.n_iter_ == 1
    share = np.mean([count in cumulative for count in counts])
    assert share < 0.5 if protected else share == 1


class NoMask(NoPad):
    draw = staticmethod(partial(np.zeros, dtype=np.uint64))


@slow
@pytest.mark.parametrize("protocol", ["sealed", None])
def test_no_means_are_taken_of_a_column_of_many_categories(protocol):
    rng, n = np.random.default_rng(0), 9000
    frame = pd.DataFrame({"shop": [f"s{i % 300}" for i in range(n)], "y": rng.normal(size=n)})
    sites = scatter(frame)
    with sites.observe() as view:
        hr.TreeRegressor(max_depth=1, protocol=protocol).fit(sites, "y")
    assert bool(view.messages(SortCategories)) == (protocol is None)
    widest = max(np.shape(part)[-1] for total in view.totals()[:4] for part in total)
    assert (widest >= 255) == (protocol is None)


@pytest.mark.parametrize(
    ("kind", "alter", "complaint"),
    [
        (Winners, lambda m: Winners(m.places % 3 + 1), "did not win"),
        (Trial, lambda m: replace(m, cuts=m.cuts + (1 << 30)), "no split of any column"),
        (Trial, lambda m: replace(m, nodes=m.nodes + 1), "not on this level"),
        (Divide, lambda m: replace(m, nodes=m.nodes + 1), "not on this level"),
    ],
)
def test_sites_check_what_they_are_asked(kind, alter, complaint, monkeypatch):
    broadcast = CoordinatorChannel.broadcast
    monkeypatch.setattr(
        CoordinatorChannel,
        "broadcast",
        lambda sites, message: broadcast(
            sites, alter(message) if type(message) is kind else message
        ),
    )
    with pytest.raises(ProtocolError, match=complaint):
        sealed("squared_error", 1, 1).fit(scatter(with_group(range(100))), "y")


# Jobs


@pytest.mark.parametrize(
    "rules",
    [{"policy": hr.Policy(require_sealed=True)}, {"study": hr.Study(label="y", sealed=True)}],
)
def test_a_site_can_demand_it(rules):
    sites = hr.simulate(dealt(with_group(range(100))), **rules)
    for model in estimator("squared_error"), hr.ForestRegressor(2):
        with pytest.raises(hr.PolicyError, match="permitted with --protocol sealed"):
            model.fit(sites, "y")
    assert sealed("squared_error", 1, 1).fit(sites, "y").n_iter_ == 1


@pytest.mark.parametrize("odd", "ac")
def test_studies_that_differ_in_demanding_it_are_told_apart(odd):
    frames = dict(zip("abc", dealt(with_group(range(100))), strict=True))
    studies = {name: hr.Study(label="y", sealed=name == odd) for name in frames}
    with pytest.raises(hr.PolicyError, match=r"differs .* in 'sealed'"):
        sealed("squared_error").fit(hr.simulate(frames, study=studies), "y")


@pytest.mark.parametrize("options", [{"strategy": "cyclic"}, {"epsilon": 1.0}])
def test_it_is_for_exact_joint_training(options):
    with pytest.raises(hr.SettingError, match="strategy 'joint', with no epsilon"):
        sealed("logistic", **options).fit(scatter(patients()), "y")


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (hr.BoostingRegressor(l1_regularization=1, protocol="sealed"), "L1 penalty"),
        (hr.TreeClassifier(criterion="entropy", protocol="sealed"), "not 'entropy'"),
        (hr.ForestRegressor(criterion="poisson", protocol="sealed"), "not 'poisson'"),
    ],
)
def test_what_splits_cannot_be_ranked_by_is_refused(model, complaint):
    with pytest.raises(hr.SettingError, match=complaint):
        model.fit(scatter(patients()), "y")


def test_counts_are_split_by_squared_error_even_where_a_side_has_no_event(tmp_path):
    frame = with_group(range(200)).assign(y=lambda f: f.x.clip(0, 1) * (4 + f.index % 2))
    files = [tmp_path / f"{name}.csv" for name in "abc"]
    for file, rows in zip(files, dealt(frame), strict=True):
        rows.to_csv(file, index=False)
    job = ["--label", "y", "--model", "tree", "--task", "poisson", "--protocol", "sealed"]
    trained = hedgerow("train", *files, *job, "--depth", 1, "--out", tmp_path / "model.json")
    assert not trained.failed, trained.err
    model = hr.load(tmp_path / "model.json")
    assert model.criterion == "squared_error"
    assert model.predict(frame) == pytest.approx(4.5 * (frame.x > 0), abs=0.1)


@slow
def test_a_job_stops_early_and_a_warm_start_goes_on():
    frame = patients()
    sites = scatter(frame)
    stopping = {"learning_rate": 3, "validation_fraction": 0.3, "n_iter_no_change": 1}
    assert sealed("logistic", 30, 1, **stopping).fit(sites, "y").n_iter_ < 10
    model = sealed("logistic", 1, 1, warm_start=True).fit(sites, "y")
    before = outputs(model, frame)
    model.set_params(n_estimators=3).fit(sites, "y")
    assert model.n_iter_ == 3
    assert log_loss(frame.y, outputs(model, frame)) < log_loss(frame.y, before)


@slow
def test_a_job_resumes_from_its_checkpoint(tmp_path):
    def interrupt(done, _total):
        if done == 2:
            raise KeyboardInterrupt

    model = sealed("logistic", 3, 2)
    sites, checkpoint = scatter(patients()), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        model.fit(sites, "y", checkpoint=checkpoint, progress=interrupt)
    with sites.observe() as view:
        model.fit(sites, "y", checkpoint=checkpoint, resume=True)
    assert model.n_iter_ == 3 > len(view.messages(Grown))
