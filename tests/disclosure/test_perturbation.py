"""What candidates' sums and the rounds' losses show, with the sites' noise and without."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import lsq_linear
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.data.roles import Roles
from hedgerow.disclosure import perturbation
from hedgerow.federation.floor import Floor
from hedgerow.models.trees.candidates import unpack
from hedgerow.protocols.horizontal.trees import boosting
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit import split_sums
from hedgerow.studies.audit.deployment import COORDINATOR, OPEN, Sample, open_tables, record
from hedgerow.studies.audit.labels import Labels
from hedgerow.studies.audit.split_sums import sort_nodes
from tests.helpers import patients, scatter


@pytest.fixture(params=[True, False], ids=["protected", "control"])
def is_noisy(request, monkeypatch):
    """The control keeps the floor, and loses only the noise."""
    if not request.param:
        monkeypatch.setattr(perturbation, "_scale", lambda _: 0)
    return request.param


def trial_of(frame, model, **values):
    job = training_job(model, values, Roles(label="y"), None)
    return record(Sample.draw(job, open_tables(job, [frame])[0]), OPEN, [COORDINATOR])


def rare_group(n, inside=0.5, outside=0.05):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"rare": rng.random(n) < 0.05, "x": rng.normal(size=n)})
    return frame.assign(y=rng.random(n) < np.where(frame.rare, inside, outside))


def test_a_tree_on_two_columns_does_not_sort_into_a_histogram(is_noisy):
    trial = trial_of(rare_group(10_000), "tree", max_depth=1)
    found = sort_nodes(trial.sample, trial.result, OPEN)
    assert found.result < 0.75 if is_noisy else found.result == 1


@pytest.mark.slow
def test_someone_who_knows_the_other_columns_cannot_solve_a_trees_sums(is_noisy):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2400, 6))).add_prefix("x")
    trial = trial_of(frame.assign(y=frame.x0 + rng.normal(size=2400) > 0), "tree")
    known = Labels(trial.result, trial.sample, trial.sample.trained)
    found = split_sums.read_forest_sums(trial.views[COORDINATOR], known)
    assert found.result < 0.9 if is_noisy else found.result > 0.99


@pytest.mark.parametrize(("n_rounds", "n_trees"), [(30, 1), (1, 30)])
def test_growing_a_boosted_tree_again_does_not_average_the_noise_away(is_noisy, n_rounds, n_trees):
    """With next to no learning, every tree shows the rare group's sums over `x` again."""
    frame, sites = rare_group(5000), scatter(rare_group(5000))
    with sites.observe() as view:
        settings = {"trees_per_round": n_trees, "max_depth": 2, "learning_rate": 1e-6}
        hr.BoostingClassifier(n_rounds, **settings).fit(sites, "y")
    rare = frame[frame.rare]
    sorted_gradients = [
        gradients[np.lexsort((-gradients, hessians))][2:]
        for seen in split_sums.boosted_rounds(view)
        for n_rows, _, gradients, hessians in seen.shuffled
        if n_rows == len(rare)
    ]
    steps = np.diff(np.mean(sorted_gradients, axis=0))

    thresholds = view.messages(boosting.Plan)[-1].bins[1].thresholds
    cells = rare.y.groupby(np.searchsorted(thresholds, rare.x, "right")).agg(["size", "first"])
    alone = cells[cells["size"] == 1].loc[1 : len(steps) - 2]
    right = max(np.mean((steps[alone.index + by] < -4) == alone["first"]) for by in (-2, -1, 0))
    assert right < 0.72 if is_noisy else right > 0.95


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_one_draw_never_comes_at_two_sizes(is_safe, monkeypatch):
    """Twice the finer sums less the coarser would have no noise. A step follows the round
    before, so the first two share theirs, and the third has half of it."""
    add, seen = perturbation.Perturbation.add_to_pairs, []

    def noting(self, words, nodes, orders, bits, label_steps):
        before = words.copy()
        add(self, words, nodes, orders, bits, label_steps)
        if (noise := (words - before)[0, np.argsort(orders[0])].astype(np.int32)).any():
            seen.append(noise)

    monkeypatch.setattr(perturbation, "FRESH_SHARE", 0)
    monkeypatch.setattr(perturbation.Perturbation, "add_to_pairs", noting)
    if not is_safe:
        monkeypatch.setattr(
            "hedgerow.protocols.horizontal.trees.joint_boosting.noise_streams",
            lambda outputs, *_: outputs,
        )
    frame = rare_group(5000).eval("y = 9 * rare + x / 9")
    hr.BoostingRegressor(3, max_depth=2, learning_rate=0.5).fit(scatter(frame), "y")
    likeness = np.corrcoef(seen)
    assert likeness[0, 1] > 0.99
    assert abs(likeness[1, 2]) < 0.3 if is_safe else likeness[1, 2] > 0.99


@pytest.mark.parametrize("n_before", [0, 12], ids=["cold", "warm"])
def test_class_weights_do_not_make_a_case_stand_out_of_the_hessians(
    is_noisy, n_before, monkeypatch
):
    """A warm start has raised the rare group's curvature well above that of the base score."""
    monkeypatch.setattr(perturbation, "FRESH_SHARE", 0)  # so that the root splits that group off
    frame = rare_group(6000, inside=0.1, outside=0.005).astype({"y": int})
    sites, rare = scatter(frame), frame[frame.rare]
    model = hr.BoostingClassifier(n_before, max_depth=1, learning_rate=0.2, warm_start=True)
    before = model.fit(sites, "y").predict_proba(rare)[:, 1].mean() if n_before else None
    model.set_params(n_estimators=n_before + 1, max_depth=2, class_weight={0: 1, 1: 1e4})
    with sites.observe() as view:
        model.fit(sites, "y")
    (seen,), plan = split_sums.boosted_rounds(view), view.messages(boosting.Plan)[-1]
    ((*_, hessians),) = (bag for bag in seen.shuffled if bag[0] == len(rare))
    chance, thresholds = before or expit(plan.model.base[0]), plan.bins[1].thresholds
    of_a_case = 1e4 * chance * (1 - chance) / seen.order.steps[0, 1]
    cases = np.sort(np.rint(hessians / of_a_case).clip(0))[-len(thresholds) :]
    has_case = np.diff(cases, prepend=0, append=rare.y.sum()) > 0
    found = has_case[np.searchsorted(thresholds, rare.x[rare.y == 1], "right")].mean()
    assert found < 0.4 if is_noisy else found > 0.9


def test_the_noise_on_gradients_follows_what_a_weighted_label_sensitivity():
    """The weights raise the base score, so a case's gradient is far smaller than its weight."""
    frame = rare_group(2000).astype({"y": int})
    sites = scatter(frame)
    with sites.observe() as view:
        hr.BoostingClassifier(1, class_weight={0: 1, 1: 1000}).fit(sites, "y")
    plan = view.messages(boosting.Plan)[-1]
    chance = expit(plan.model.base[0])
    assert plan.label_sensitivity()[0, 0] == pytest.approx(1000 * (1 - chance) + chance)


@pytest.mark.parametrize("model", [hr.BoostingClassifier, hr.BoostingRegressor])
def test_a_rare_case_does_not_stand_out_of_the_noise(is_noisy, model):
    """Each sum rounds to a number of cases, and how many sums have each number places the cases."""
    frame = rare_group(6000, inside=0.1, outside=0.005).astype({"y": int})
    sites, rare = scatter(frame), frame[frame.rare]
    with sites.observe() as view:
        model(1, max_depth=2).fit(sites, "y")
    (seen,), thresholds = (
        split_sums.boosted_rounds(view),
        view.messages(boosting.Plan)[-1].bins[1].thresholds,
    )
    ((*_, gradients, hessians),) = (bag for bag in seen.shuffled if bag[0] == len(rare))
    gradient_step, hessian_step = seen.order.steps[0]
    expected = hessians * hessian_step * (1 if model is hr.BoostingClassifier else frame.y.mean())
    cases = np.sort(np.rint(expected - gradients * gradient_step).clip(0))[-len(thresholds) :]
    has_case = np.diff(cases, prepend=0, append=rare.y.sum()) > 0
    found = has_case[np.searchsorted(thresholds, rare.x[rare.y == 1], "right")].mean()
    assert found < 0.4 if is_noisy else found > 0.9


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
@pytest.mark.slow
def test_categories_totals_do_not_covary_by_the_rows_that_they_share(is_safe, monkeypatch):
    if not is_safe:
        monkeypatch.setattr(
            "hedgerow.models.trees.gradients.Shard.category_totals",
            lambda shard, layout: shard.histograms[:, layout.category_slots],
        )
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(list("abcdefghijkl"), (480, 2)), columns=["job", "town"])
    sites = scatter(frame.assign(x=rng.normal(size=480), y=rng.random(480) < 0.3))
    with sites.observe() as view:
        hr.BoostingClassifier(400, max_depth=1, learning_rate=1e-6).fit(sites, "y")
    totals = np.array([parts[-2][0] for parts in view.totals() if len(parts) == 5])
    likeness = sum(np.corrcoef(sums.T)[:12, 12:] for sums in unpack(totals))
    found = np.corrcoef(likeness.ravel(), pd.crosstab(frame.job, frame.town).to_numpy().ravel())
    assert found[0, 1] < 0.25 if is_safe else found[0, 1] > 0.5


@pytest.mark.slow
def test_the_roots_sums_do_not_covary_by_the_rows_that_they_share(is_noisy):
    """Opposite monotone constraints tell the coordinator which sums are of which column."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.permutation(400) // 20 for name in ("up", "down")})
    sites = scatter(frame.assign(y=rng.random(400) < 0.3))
    with sites.observe() as view:
        settings = {"trees_per_round": 30, "monotonic_cst": {"up": 1, "down": -1}}
        hr.BoostingClassifier(30, max_depth=1, learning_rate=1e-6, **settings).fit(sites, "y")
    roots = [node[2:] for seen in split_sums.boosted_rounds(view) for node in seen.shuffled]
    pairs = np.array(roots).reshape(len(roots), 2, 2, -1)  # tree, gradient or Hessian, column, cut
    in_order = np.take_along_axis(pairs, pairs[:, 1:].argsort(axis=-1), axis=-1)
    by_bin = np.diff(in_order, prepend=0).reshape(len(roots), 2, 38)
    likeness = sum(np.corrcoef(sums)[:19, 19:] for sums in by_bin.transpose(1, 2, 0))
    shared = pd.crosstab(frame.up, frame.down).to_numpy()[:19, :19]
    found = roc_auc_score(shared[shared <= 1], likeness[shared <= 1])  # a lone row, or nobody
    assert found < 0.66 if is_noisy else found > 0.75


def test_a_leafs_sums_give_its_value_and_not_its_hessian(is_noisy):
    frame = rare_group(3000)
    sites, model = scatter(frame), hr.BoostingClassifier(2, l2_regularization=5)
    with sites.observe() as view:
        model.fit(sites, "y")
    seen, fitted = split_sums.boosted_rounds(view)[0], model.model_
    (_, hessians), rows = (seen.closing[0][:, :2] * seen.order.units).T, seen.closing[0][:, 2]
    chance = expit(fitted.base[0])
    errors = np.abs(hessians / (chance * (1 - chance)) - rows)
    assert np.median(errors) > 1 if is_noisy else errors.max() < 1e-3

    one = hr.BoostingClassifier(1, l2_regularization=5).fit(sites, "y")
    by_leaf = frame.y.groupby(one.decision_function(frame) - fitted.base[0]).agg(["sum", "size"])
    newton = (by_leaf["sum"] - chance * by_leaf["size"]) / (
        by_leaf["size"] * chance * (1 - chance) + 5
    )
    is_one_leaf = by_leaf["size"].isin(rows)  # leaves with equal values are grouped together
    assert by_leaf.index[is_one_leaf].to_numpy() == pytest.approx(
        0.1 * newton[is_one_leaf].to_numpy(), abs=1e-5
    )


def test_nearly_equal_subsamples_do_not_differ_by_one_row():
    """Nested samples of these sizes would differ by none or one in most rounds."""
    sites, model = scatter(patients()), hr.BoostingClassifier(20, max_depth=1)
    fits = (model.set_params(subsample=s).fit(sites, "y").model_ for s in (0.8, 0.801))
    smaller, larger = (np.array([tree.rows[0] for tree in fit.trees]) for fit in fits)
    assert np.isin(larger - smaller, (0, 1)).mean() < 0.3


def test_a_job_that_learns_nothing_shows_no_noise_to_take_off_another_jobs_rounds():
    frame = patients().assign(late=np.arange(600) < 200)
    model = hr.BoostingClassifier(8, learning_rate=1e-12).fit(frame, "y", validation="late")
    assert np.ptp(model.validation_losses_) == 0
    assert model.validation_losses_[0] != model.validation_metrics_["log_loss"]


@pytest.mark.slow
def test_the_rounds_losses_cannot_be_solved_for_the_validation_labels(is_noisy):
    frame = patients(n=900).assign(late=np.arange(900) < 200)
    model = hr.BoostingClassifier(150, n_iter_no_change=150).fit(
        scatter(frame), "y", validation="late"
    )
    # With no early stopping, the same trees give the scores of every round.
    whole = hr.BoostingClassifier(150).fit(frame[~frame.late], "y", drop="late").model_
    held, labels = read_table(frame[frame.late]), frame.y[frame.late] == "yes"
    scores = np.array([whole.scores(held, n)[0] for n in range(1, 151)], float)
    totals = np.logaddexp(0, scores).sum(axis=1) - 200 * model.validation_losses_
    prior = expit(scores[model.n_iter_ - 1])

    def share_right(noise):
        trust = np.diag(noise / np.sqrt(prior * (1 - prior) + 0.01))
        found = lsq_linear(
            np.vstack([scores, trust]), np.append(totals, trust @ prior), (0, 1), "bvls"
        )
        return np.mean((found.x > 0.5) == labels)

    best = max(map(share_right, (1e-6, 0.03, 0.2, 1)))
    assert best < 0.9 if is_noisy else best > 0.99


def test_equal_rows_do_not_add_up_the_error_in_a_rounds_loss():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.random(8000) < 0.5, "b": rng.random(8000) < 0.3})
    frame = frame.assign(y=rng.random(8000) < 0.2 + 0.3 * frame.a, late=np.arange(8000) < 4000)
    model = hr.BoostingClassifier(10).fit(scatter(frame), "y", validation="late")
    error = model.validation_losses_[model.n_iter_ - 1] / model.validation_metrics_["log_loss"] - 1
    assert 0 < abs(error) * 4000 < 5


@pytest.mark.parametrize("strategy", ["joint", "cyclic"])
def test_equal_rows_leave_the_other_rows_losses_coarse(strategy):
    """Fine losses, less the one error that equal rows share, are equations in the labels."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=3000) * (np.arange(3000) % 1000 < 80)})
    frame = frame.assign(y=rng.random(3000) < expit(frame.x - 1), late=np.arange(3000) < 1000)

    def is_coarse(**rules):
        sites = hr.simulate([frame[start::3] for start in range(3)], **rules)
        model = hr.BoostingClassifier(6, strategy=strategy).fit(sites, "y", validation="late")
        sixteenths = model.validation_losses_ * 1000 * 16 * 32  # of the least loss's power of two
        return np.allclose(sixteenths, np.rint(sixteenths), rtol=0, atol=1e-6)

    assert is_coarse(policy=hr.Policy(strategies=(strategy,))) and not is_coarse()


@pytest.mark.slow
def test_inertias_cannot_be_solved_for_a_clusters_exact_sum(is_noisy):
    """Fits of one partition have other jitter, so each inertia is a new equation in its sum."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(600, 2)) + 10 * (np.arange(600) < 200)[:, None]
    frame = pd.DataFrame(points, columns=["a", "b"])
    sites = hr.simulate([frame[start::3] for start in range(3)], study={})
    terms, totals = [], []
    for seed in range(6):
        model = hr.KMeans(2, scale=False, random_state=seed).fit(sites)
        near, far = sorted(model.cluster_centers_, key=sum)
        terms.append(2 * (far - near))
        known = (points**2).sum() + 200 * far @ far + 400 * near @ near - 2 * near @ points.sum(0)
        totals.append(known - model.inertia_)
    error = np.abs(np.linalg.lstsq(terms, totals)[0] - points[:200].sum(axis=0)).max()
    assert error > 1 if is_noisy else error < 1e-3


def test_the_noise_grows_with_the_floor_and_a_floor_of_one_has_none():
    steps = [perturbation.noise_deviations(Floor(rows))[1] for rows in (1, 20, 80)]
    assert perturbation.max_noise(np.array(steps)).tolist() == [0, 9, 18]
