"""What a regression's messages tell of single rows. In each control, the basis is not secret."""

from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm
from scipy.special import expit

import hedgerow as hr
from hedgerow.crypto.keystream import Keystream
from hedgerow.disclosure import basis
from hedgerow.disclosure.basis import Reached, Request, Share
from hedgerow.disclosure.blur import SLACK
from hedgerow.federation.secure_sum import as_floats
from hedgerow.models.glm.lbfgs import lbfgs
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.models.glm.newton import Problem
from hedgerow.protocols.horizontal.parametric import Agreement
from tests.classical.regressions import cohort, estimated, fit, guarded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AGES, HOURS = np.arange(18, 90), np.arange(1, 60)


def people(seed=0, n=900):
    """Whole numbers, and two text columns whose levels often meet in one row."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.choice(AGES, n), "hours": rng.choice(HOURS, n)})
    frame = frame.assign(job=rng.choice(list("abcdefghijklmnopqr"), n))
    frame = frame.assign(town=rng.choice(list("ABCDEFGHIJKLMNOPQR"), n))
    return frame.assign(y=rng.random(n) < expit(frame.age / 40 + frame.hours / 50 - 3))


@pytest.fixture(params=[True, False], ids=["protected", "control"])
def is_secret(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(basis, "random_basis", lambda _stream, size: np.eye(size))
    return request.param


def watch(task, frame, parameters=None, **roles):
    """The model, and every matrix that the coordinator summed in the fit."""
    sites = guarded(frame)
    with sites.observe() as view:
        model = fit(task, sites, parameters, **roles)
    start = next(at for at, event in enumerate(view) if isinstance(event.content, Agreement))
    size, matrices = 1 + model.model_.design.width, []
    for event in view[start:]:
        for row in as_floats(event.content[0]) if event.step == "total" else ():
            lower = np.zeros((size, size))
            lower[np.tri(size, dtype=bool)] = row[2 + size :]
            matrices.append(lower + np.tril(lower, -1).T)
    return model, matrices


def encoded(model, frame):
    return np.column_stack([np.ones(len(frame)), model.model_.design.matrix(model._table(frame))])


def lone_rows(rows):
    """Each pair of 0/1 columns that meet in one row, and that row."""
    flags = [at for at, column in enumerate(rows.T) if at and np.isin(column, [0, 1]).all()]
    both = {(i, j): np.flatnonzero(rows[:, i] * rows[:, j]) for i in flags for j in flags if i < j}
    return {pair: found[0] for pair, found in both.items() if len(found) == 1}


def readings(seen, expected):
    """The matrix as it is, and turned back as well as a like table's `expected` Hessian allows:
    by matching eigenvectors, or by the least change of basis."""
    (values, _), (_, axes) = np.linalg.eigh(seen), np.linalg.eigh(expected)
    return [seen, axes * values @ axes.T, np.real(sqrtm(seen @ expected)), expected]


@pytest.mark.parametrize("penalty", [{}, {"C": 1}])
def test_no_record_follows_from_a_hessian(penalty, is_secret):
    frame = people()
    model, matrices = watch("binary", frame, penalty)
    rows, others, head = encoded(model, frame), encoded(model, people(1)), model.model_.head
    point, grid = np.append(head.intercepts, head.coefficients), np.array([*product(AGES, HOURS)])
    design, chances = model.model_.design, expit(others @ point)
    partial_scores = point[0] + (grid - design.centres[:2]) / design.scales[:2] @ point[1:3]
    lone, shares = lone_rows(rows), []
    for hessian in readings(matrices[-1], others.T * chances * (1 - chances) @ others):
        right = 0
        for (i, j), row in lone.items():
            chances = expit(partial_scores + point[i] + point[j])
            guess = grid[np.abs(chances * (1 - chances) - hessian[i, j]).argmin()]
            right += (guess == frame.loc[row, ["age", "hours"]]).all()
        shares.append(right / len(lone))
    assert len(lone) > 30
    assert max(shares) < 0.1 if is_secret else max(shares) > 0.8


def test_no_weight_follows_from_a_gram_matrix(is_secret):
    frame, like = (people(seed).assign(y=lambda f: np.sin(f.index)) for seed in (0, 1))
    model, matrices = watch("regression", frame, {"errors": "model"}, sample_weight="age")
    lone, others = lone_rows(encoded(model, frame)), encoded(model, like)
    expected = others.T * (like.age / like.age.mean()).to_numpy() @ others
    shares = [
        np.mean(
            [round(gram[pair] * frame.age.mean()) == frame.age[at] for pair, at in lone.items()]
        )
        for seen in matrices
        for gram in readings(seen, expected)
    ]
    assert len(lone) > 30
    assert max(shares) < 0.2 if is_secret else max(shares) == 1


@pytest.mark.parametrize("task", ["binary", "poisson"])
def test_no_record_follows_from_a_wide_offset(task, is_secret):
    """The first row's offset lies at the mean, or far above it, so it has all the curvature."""
    frame = people()[:899].assign(y=lambda f: f.y * 1)
    wide = np.resize([30.0, -30.0], len(frame)) if task == "binary" else np.full(len(frame), -30.0)
    frame["o"] = np.where(frame.index == 0, 0, wide)
    with pytest.raises(hr.PolicyError, match="he offset 'o'"):
        fit(task, guarded(frame), offset="o")
    sites = hr.simulate([frame[k::3] for k in range(3)])  # which refuse nothing
    with sites.observe() as view:
        penalty = {"C": 1e30} if task == "binary" else {"alpha": 1e-30}
        model = fit(task, sites, penalty | {"max_iter": 1}, offset="o")
    record = encoded(model, frame[:1])[0]
    size = len(record)
    sums = [as_floats(parts[0])[0] for parts in view.totals()]
    triangles = [row[2 + size :] for row in sums if len(row) == 2 + size * (size + 3) // 2]
    first_columns = [triangle[np.cumsum(range(size))] for triangle in triangles if triangle[0] > 0]
    assert first_columns
    assert (
        any(np.allclose(column / column[0], record, atol=0.01) for column in first_columns)
        != is_secret
    )


def test_the_spectrum_does_not_tell_neighbouring_tables_apart():
    """For someone who knows every row but one's weight. The control only rotates."""
    rows = np.random.default_rng(0).normal(size=(100, 4))
    grams = [rows.T @ rows + extra * np.outer(rows[0], rows[0]) for extra in (0, 1)]
    spectra, stream = np.log(np.linalg.eigvalsh(grams)), Keystream(bytes(16))

    def accuracy(turn):
        seen = [np.linalg.eigvalsh(m.T @ grams[k % 2] @ m) for k in range(400) for m in [turn()]]
        guesses = ((np.log(seen)[:, None] - spectra) ** 2).sum(axis=2).argmin(axis=1)
        return np.mean(guesses == np.arange(400) % 2)

    assert accuracy(lambda: basis.random_basis(stream, 4)) < 0.58
    assert accuracy(lambda: np.linalg.qr(basis.random_basis(stream, 4))[0]) == 1


@pytest.mark.parametrize("size", [1, 2, 30, 300])
def test_a_basis_is_well_conditioned(size):
    assert np.linalg.cond(basis.random_basis(Keystream(bytes(16)), size)) < 10


def test_errors_have_four_digits_and_only_sites_see_the_variances():
    sites = guarded(cohort("regression"))
    with sites.observe() as view:
        model = fit("regression", sites)
    with sites.observe("site1") as own:
        assert fit("regression", sites).model_ == model.model_  # whatever bases were drawn
    errors = [row.standard_error for row in estimated(model)]
    assert errors == [float(f"{error:.4g}") for error in errors]
    last_share = max(at for at, event in enumerate(view) if isinstance(event.content, Share))
    assert not any(event.step == "total" for event in view[last_share:])
    *_, (variances, *_) = (parts for parts in own.totals() if isinstance(parts[0], list))
    assert len(variances) == len(errors) + 1 and isinstance(variances[0], Fraction)
    digits = own.messages(Share)[-1].limbs
    assert_allclose(digits.mean(axis=1) / 2**16, 0.5, atol=0.25)  # the inverse has 60 of 192 bits


@pytest.mark.parametrize("settings", [{"C": 10, "l1_ratio": 1}, {"C": 1, "solver": "lbfgs"}])
def test_the_coordinator_of_a_first_order_fit_sees_no_gradient(settings):
    sites = guarded(people())
    with sites.observe() as view:
        fit("binary", sites, settings)
    start = next(at for at, event in enumerate(view) if isinstance(event.content, Agreement))
    rounds = [
        request.wanted for request in view.messages(Request) if isinstance(request.wanted, Reached)
    ]
    assert not any(event.step == "total" for event in view[start:])
    assert len(rounds) > 30 and not any(reached.point for reached in rounds)


@pytest.mark.parametrize("floor", [20, 1], ids=["protected", "control"])
def test_no_site_solves_the_gradients_for_the_rows_in_which_levels_meet(floor):
    frame, rng = people().assign(y=lambda f: np.sin(f.index)), np.random.default_rng(1)
    for k in range(1, 9):  # correlated columns make the fit long
        frame[f"like_age{k}"] = frame.age + rng.normal(size=len(frame)) * 2 * k
    settings = {"alpha": 1e-4, "l1_ratio": 1, "min_samples_leaf": floor}
    with (sites := guarded(frame, floor)).observe("site1") as view:
        model = fit("regression", sites, settings)
    assert np.abs(model.coef_ - fit("regression", frame, settings).coef_).max() < 1e-4
    rows, points = encoded(model, frame), []
    gram, size = rows.T @ rows, rows.shape[1]
    sums = [as_floats(x[0])[0] for x in view.totals() if np.shape(x[0]) == (3, 1, 2 + size)]

    def replayed(asked):
        points.extend(asked)
        return [Derivatives(sums[len(points) - 1][1], sums[len(points) - 1][2:], None)]

    l1 = np.append(0, np.full(size - 1, 1e-4 * len(frame) / frame.y.std(ddof=0)))
    problem = Problem(np.zeros(size), np.ones(size, bool), l1, 0 * l1)
    lbfgs(replayed, problem, np.diag(gram) / 4, len(sums), slack=SLACK * (floor > 1))
    points, gradients = np.array(points), np.array(sums)[: len(points), 2:]
    pull = rows.T @ (frame.y - frame.y.mean()) / frame.y.std(ddof=0)
    assert np.abs(points[-1] @ gram - pull - gradients[-1]).max() < 1e-2
    steps = np.linalg.norm(np.diff(points, axis=0), axis=1, keepdims=True) + 1e-9
    known = np.column_stack([points - points[-1], np.ones(len(points))])[1:] / steps
    solved = np.linalg.lstsq(known, gradients[1:] / steps, rcond=1e-12)[0][:size]
    found = np.mean([round((solved + solved.T)[pair] / 2) == 1 for pair in lone_rows(rows)])
    assert found < 0.3 if floor > 1 else found > 0.9
