"""What candidates' sums and the rounds' losses show, with the sites' noise and without."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import lsq_linear
from scipy.special import expit

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.data.roles import Roles
from hedgerow.disclosure import perturbation
from hedgerow.federation.floor import Floor
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit import bags
from hedgerow.studies.audit.deployment import COORDINATOR, OPEN, open_tables, record
from hedgerow.studies.audit.few_columns import sort_nodes
from hedgerow.studies.audit.labels import Labels
from hedgerow.studies.audit.sample import Sample
from tests.helpers import patients, scatter


@pytest.fixture(params=[True, False], ids=["protected", "control"])
def is_noisy(request, monkeypatch):
    """The control keeps the floor, and loses only the noise."""
    if not request.param:
        monkeypatch.setattr(perturbation, "_NORMAL", np.zeros(256))
    return request.param


def trial_of(frame, model, **values):
    job = training_job(model, values, Roles(label="y"), None)
    return record(Sample.draw(job, open_tables(job, [frame])[0]), OPEN, [COORDINATOR])


def rare_group(n):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"rare": rng.random(n) < 0.05, "x": rng.normal(size=n)})
    return frame.assign(y=rng.random(n) < np.where(frame.rare, 0.5, 0.05))


def test_a_tree_on_two_columns_does_not_sort_into_a_histogram(is_noisy):
    trial = trial_of(rare_group(10_000), "tree", max_depth=1)
    found = sort_nodes(trial.sample, trial.result, OPEN)
    assert found.result < 0.75 if is_noisy else found.result == 1


def test_someone_who_knows_the_other_columns_cannot_solve_a_trees_sums(is_noisy):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2400, 6))).add_prefix("x")
    trial = trial_of(frame.assign(y=frame.x0 + rng.normal(size=2400) > 0), "tree")
    known = Labels(trial.result, trial.sample, trial.sample.trained)
    found = bags.read_forest_bags(trial.views[COORDINATOR], known)
    assert found.result < 0.9 if is_noisy else found.result > 0.99


def test_growing_a_boosted_tree_again_does_not_average_the_noise_away(is_noisy):
    """With next to no learning, every round shows the rare group's sums over `x` again."""
    frame, sites = rare_group(5000), scatter(rare_group(5000))
    with sites.observe() as view:
        hr.BoostingClassifier(30, max_depth=2, learning_rate=1e-6).fit(sites, "y")
    rare, sorted_gradients = frame[frame.rare], []
    for seen in bags.boosted_rounds(view):
        ((*_, gradients, hessians),) = (bag for bag in seen.bags if bag[0] == len(rare))
        sorted_gradients.append(gradients[np.lexsort((-gradients, hessians))][2:])
    steps = np.diff(np.mean(sorted_gradients, axis=0))

    thresholds = view.messages(bags.Plan)[-1].bins[1].thresholds
    cells = rare.y.groupby(np.searchsorted(thresholds, rare.x, "right")).agg(["size", "first"])
    alone = cells[cells["size"] == 1].loc[1 : len(steps) - 2]
    right = max(np.mean((steps[alone.index + by] < -4) == alone["first"]) for by in (-2, -1, 0))
    assert right < 0.8 if is_noisy else right > 0.95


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


def test_the_noise_grows_with_the_floor_and_a_floor_of_one_has_none():
    assert [perturbation.most_steps(Floor(rows)) for rows in (1, 20, 80)] == [0, 9, 18]
