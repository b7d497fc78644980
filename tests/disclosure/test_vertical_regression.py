"""Inferences against vertical regression. Each has a control, in which it succeeds."""

from contextlib import nullcontext, suppress
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import eigh

import hedgerow as hr
from hedgerow.crypto import wide
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.read import read_table
from hedgerow.mpc.engine import Revealed
from hedgerow.protocols.scoring import regression
from hedgerow.protocols.vertical.linear import circuits
from hedgerow.protocols.vertical.linear.job import Solution
from hedgerow.runtime.sources import LoadedTable
from tests.vertical.parties import looks_uniform

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
N = 2000
ROWS = np.arange(N)
SCORING = hr.Policy(actions=("train", "predict"))
OFF = hr.Policy(min_leaf=1)
with_control = pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])


def hospital():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 90, N),
            "income": rng.lognormal(10, 0.5, N).round(),
            "school": rng.integers(1, 17, N),
            "hours": rng.normal(40, 10, N).round(),
            "hiv": (rng.random(N) < 0.15) * 1,
        }
    )


CELLS = hospital()
TERM = ((CELLS - CELLS.mean()) / CELLS.std()).sum(axis=1).to_numpy() / 2
NOISE = np.random.default_rng(1).normal(size=N)


def federation(own, policy, partner=CELLS, **others):
    by_site = {"insurer": pd.DataFrame(own), "hospital": pd.DataFrame(partner), **others}
    by_site = {site: frame.assign(id=ROWS) for site, frame in by_site.items()}
    return hr.simulate(by_site, id="id", policy=policy)


def guarded(kind, is_safe, **settings):
    """The estimator and the policy, by default or with the floor off."""
    return (
        (kind(**settings), hr.Policy()) if is_safe else (kind(min_samples_leaf=1, **settings), OFF)
    )


def explained(estimates, truth):
    return 1 - np.mean((estimates - truth) ** 2) / np.var(truth)


def calibrated(figures, known):
    """Every row's cells, as a linear function of its figures that fits the known people's."""
    figures = np.column_stack([np.ones(len(figures)), figures])
    return figures @ np.linalg.lstsq(figures[known], CELLS.to_numpy(float)[known])[0]


def columns_of(matrix):
    return {f"x{j}": column for j, column in enumerate(matrix.T)}


def own_score(model, site, frame):
    return model.model_.parts[site].scores(read_table(pd.DataFrame(frame)))[0]


class TestCellsFromCovariance:
    """The label holder has nearly as many columns as rows with any weight."""

    K = 60

    def table(self):
        rng = np.random.default_rng(2)
        columns = rng.normal(size=(N, self.K))
        columns[self.K : self.K + 15] = 0
        return columns, columns_of(columns) | {"y": NOISE, "w": 1.0 * (self.K + 15 > ROWS)}

    def test_it_is_refused(self):
        with pytest.raises(hr.PolicyError, match="10 training rows, as weighted"):
            hr.LinearRegression().fit(federation(self.table()[1], hr.Policy()), "y", "w")

    @with_control
    def test_standard_errors_do_not_give_the_cells_even_with_no_floor(self, is_safe):
        (columns, own), rows = self.table(), self.K + 15
        sites = federation(own, OFF)
        with sites.observe("insurer") as view:
            model = hr.LinearRegression(min_samples_leaf=1).fit(sites, "y", "w")
        (solution,) = view.messages(Solution)
        assert [array.shape for array in (solution.coefficients, solution.errors)] == [(61,)] * 2
        assert not (np.frexp(solution.errors)[0] * 2**15 % 1).any()
        shares = [m.share for m in (event.content for event in view) if hasattr(m, "share")]
        shares = [share for share in shares if getattr(share, "size", 0) > 1000]
        assert shares and all(map(looks_uniform, shares))

        ours = np.column_stack([np.ones(N), columns])[:rows]
        both = np.column_stack([ours, (CELLS - CELLS.mean())[:rows]])
        covariance = np.linalg.inv(both.T @ both)[:61, :61]  # the control is sent this
        if is_safe:  # its errors, with the correlations that its own columns suggest
            alone = np.linalg.inv(ours.T @ ours)
            ratios = (
                model.summary(site="insurer").columns()["standard_error"] / np.diag(alone) ** 0.5
            )
            covariance = alone * np.outer(ratios, ratios)
        mixed = ours @ eigh(np.linalg.inv(covariance), ours.T @ ours)[1][:, :5]
        hiv = CELLS.hiv.to_numpy()[: self.K]
        known = np.r_[np.flatnonzero(hiv)[:2], np.flatnonzero(hiv == 0)[:8]]
        ages = calibrated(mixed[: self.K], known)[:, 0]
        exact = np.delete(np.rint(ages) == CELLS.age[: self.K], known).mean()
        assert exact < 0.2 if is_safe else exact == 1

    def test_the_coordinators_file_has_no_covariance(self, tmp_path):
        sites = federation({"x": NOISE[::-1], "y": TERM + NOISE}, hr.Policy())
        hr.LinearRegression().fit(sites, "y").save(tmp_path / "model")
        assert "covariance" not in (tmp_path / "model" / "coordinator.json").read_text()


def aimed(way):
    """A label holder's table and roles, which make its coefficients turn on the first 30 rows."""
    rng, chosen = np.random.default_rng(3), ROWS < 30
    columns, own, roles = rng.normal(size=(N, 30)), {}, {}
    labels, others = rng.logistic(size=N) < TERM, ROWS >= 700
    crowds = ROWS[:, None] % 30 == np.arange(30)
    if way == "indicators":
        columns = np.eye(N, 30) + 1e-3 * columns
    elif way == "weights":  # with hundreds of effective rows
        columns = crowds * ~others[:, None] * 1.0
        own["w"], roles["sample_weight"] = np.where(chosen | others, 1, 1e-3), "w"
    elif way == "validation":
        columns = crowds * ~others[:, None] * 1.0
        own["v"], roles["validation"] = ~chosen & ~others, "v"
    elif way == "offsets":
        columns = crowds * ~others[:, None] * 1.0
        own["o"], roles["offset"] = np.where(chosen | others, 0, 30 * (2 * labels - 1)), "o"
    elif way == "saturation":
        columns = np.c_[crowds * ~others[:, None], ~(chosen | others) * (2 * labels - 1)] * 1.0
    return columns, own | {"y": labels}, roles


@with_control
@pytest.mark.parametrize("way", ["indicators", "weights", "validation", "offsets", "saturation"])
@pytest.mark.slow
def test_a_label_holder_cannot_aim_its_coefficients(way, is_safe):
    """Under a ridge, a coefficient is its column's sum of residuals, which gives a lone row's."""
    columns, own, roles = aimed(way)
    own |= columns_of(columns)
    strength = {"indicators": 2e-3, "saturation": 1e3}.get(way, 10)
    model, policy = guarded(hr.LogisticRegression, is_safe, C=strength)
    sites, read = federation(own, policy), 0
    with suppress(hr.PolicyError) if is_safe else nullcontext():
        model.fit(sites, "y", **roles)
        part, truth = model.model_.parts["insurer"], own_score(model, "hospital", CELLS)[:30]
        slopes = dict(zip(part.design.names, part.head.coefficients[0], strict=True))
        scales = dict(zip(part.design.names, part.design.scales, strict=True))
        residuals = np.array([slopes.get(f"x{j}", 0) * scales.get(f"x{j}", 0) for j in range(30)])
        chances = np.clip(own["y"][:30] - residuals / model.C, 1e-15, 1 - 1e-15)
        terms = np.log(chances / (1 - chances)) - own_score(model, "insurer", own)[:30]
        read = np.corrcoef(terms, truth)[0, 1] ** 2
    assert read < 0.25 if is_safe else read > 0.5


@with_control
@pytest.mark.parametrize("shape", ["category", "difference"])
def test_a_partner_cannot_read_a_label_where_few_of_its_rows_train(shape, is_safe):
    """Forty rows stand out in its columns, and the label holder trains on just one of them."""
    marked = ROWS < 40
    partner = {"a": NOISE[::-1], "b": marked * 1.0}
    if shape == "difference":
        partner["b"] = partner["a"] + marked * (1 + ROWS / 40)

    def term_of_row_7(label):
        own = {"y": np.where(ROWS == 7, label, NOISE), "v": (ROWS < 400) & (ROWS != 7)}
        model, policy = guarded(hr.LinearRegression, is_safe)
        model.fit(federation(own, policy, partner), "y", validation="v")
        return own_score(model, "hospital", partner)[7], model.notes_

    if is_safe and shape == "difference":
        with pytest.raises(hr.PolicyError, match="columns of 'hospital' single out a few"):
            term_of_row_7(2)
        return
    (high, notes), (low, _) = term_of_row_7(2), term_of_row_7(0)
    assert (high - low) / 2 < 0.05 if is_safe else (high - low) / 2 > 0.9
    assert any("'hospital' left out 1" in note for note in notes) == is_safe
    assert "'b'" not in " ".join(notes)


@with_control
def test_no_column_rests_on_a_few_people_together(is_safe):
    """Each of five people has a leverage of only a fifth."""
    own = {"x": (ROWS < 5) + 1e-3 * NOISE[::-1], "z": NOISE[::-1], "y": TERM + NOISE}
    model, policy = guarded(hr.LinearRegression, is_safe)
    model.fit(federation(own, policy), "y")
    design = model.model_.parts["insurer"].design.matrix(read_table(pd.DataFrame(own)))
    share = np.linalg.norm(np.linalg.qr(design)[0][:5], 2) ** 2
    assert share < 0.9 if is_safe else share > 0.99


@with_control
@pytest.mark.slow
def test_new_columns_in_many_jobs_do_not_add_up_to_a_partners_term(is_safe):
    """Each job gives the label holder its columns' sums of the hospital's term."""
    n, rng = 400, np.random.default_rng(4)
    own = pd.DataFrame(columns_of(rng.normal(size=(n, n)))).assign(
        y=(TERM + NOISE)[:n], id=ROWS[:n]
    )
    policy = hr.Policy() if is_safe else hr.Policy(min_rows_per_parameter=0)
    sites = hr.simulate({"a": own, "b": CELLS[["age"]].assign(id=ROWS)}, id="id", policy=policy)
    equations, sums = [], []
    with suppress(hr.PolicyError):
        for names in np.split(own.columns[:n].to_numpy(), 10):
            dropped = list(own.columns[:n].difference(names))
            model = hr.LinearRegression().fit(sites, "y", drop=dropped)
            columns = (own[names] - own[names].mean()).to_numpy()
            equations.append(columns.T)
            sums.append(columns.T @ (own.y - own_score(model, "a", own)))
    term = np.linalg.lstsq(np.vstack(equations), np.concatenate(sums), 0.02)[0]
    read = np.corrcoef(term, CELLS.age[:n])[0, 1] ** 2
    assert read < 0.2 if is_safe else read > 0.7


@with_control
def test_two_jobs_on_nearly_equal_columns_do_not_give_a_label(is_safe):
    """The hospital has two readings that differ for one person, and each job drops one."""
    partner = {"first": NOISE[::-1], "second": NOISE[::-1] + 3 * (ROWS == 7)}
    labels = NOISE + 4 * (ROWS == 7)
    model, policy = guarded(hr.LinearRegression, is_safe)
    sites, sums = federation({"y": labels}, policy, partner | {"age": CELLS.age}), []
    for kept, dropped in [("first", "second"), ("second", "first")]:
        model.fit(sites, "y", drop=[dropped])
        sums.append(partner[kept] @ own_score(model, "hospital", partner | {"age": CELLS.age}))
        sums[-1] += partner[kept].sum() * labels.mean()
    assert ((sums[1] - sums[0]) / 3 == pytest.approx(labels[7], abs=0.1)) != is_safe
    assert bool(model.notes_) == is_safe


def test_the_same_columns_again_are_not_counted_again():
    own = columns_of(np.random.default_rng(5).normal(size=(N, 90))) | {"y": TERM + NOISE}
    sites = federation(own, hr.Policy())
    for alpha in (0.1, 0.2, 0.3):
        hr.LinearRegression(alpha).fit(sites, "y")
    assert sites.vaults["hospital"].releases.parameters() == 90 + 1  # and the training rows


@with_control
def test_the_label_holder_cannot_unmask_each_partners_term(is_safe):
    """In the control, partners take their masks from the key that all sites have."""
    others = {"gp": CELLS[["age"]], "college": CELLS[["school"]]}
    sites = federation({"y": TERM + NOISE > 0}, SCORING, CELLS[["hiv"]], **others)
    model = hr.LogisticRegression().fit(sites, "y")
    shared = patch.object(regression, "derive", lambda _secret, _purpose, key: key)
    with nullcontext() if is_safe else shared, sites.observe("insurer") as view:
        model.predict_proba(sites)
    heard = {e.peer: e.content.steps for e in view if isinstance(e.content, regression.MaskedTerms)}
    keys = [event.content for event in view if event.step == "key"]
    assert len(heard) == 3
    for site, column in {"hospital": "hiv", "gp": "age", "college": "school"}.items():
        masks = [Keystream(key).draw((1, N)) for key in keys]
        tries = [heard[site] + np.uint64(k % 2**64) * mask for mask in masks for k in range(-2, 3)]
        fewest = min(len(np.unique(guess)) for guess in tries)
        assert fewest == (N if is_safe else CELLS[column].nunique())


@with_control
def test_the_coordinator_cannot_find_people_among_the_scores(is_safe):
    """It knows the label holder's column and the model. It looks for the two scores that each of
    the sixty most extreme people might have."""
    known, flags = np.random.default_rng(6).standard_t(4, N), ROWS % 2
    own = {"x": known, "y": np.random.default_rng(7).logistic(size=N) < known + 1.5 * flags}
    sites = federation(own, hr.Policy(allow_few_columns=True), {"hiv": flags})
    undecoyed = patch.object(circuits, "_n_decoys", lambda _floor: 0)
    with nullcontext() if is_safe else undecoyed, sites.observe() as view:
        model = hr.LogisticRegression().fit(sites, "y").open()
    *_, last = (total for total, *_ in view.totals() if total.ndim == 1 and len(total) >= N)
    people = np.argsort(-np.abs(known) * (np.abs(known) < 13))[:60]
    evidence = np.zeros(len(people))
    for hiv in (0, 1):
        score = model.decision_function(pd.DataFrame({"x": known[people], "hiv": hiv}))
        near = np.abs(last / 4096 - score[:, None]) < 1.01 / 64
        evidence += (2 * hiv - 1) * np.log(0.01 + near.sum(axis=1))
    truth = flags[people] == 1
    auc = (evidence[truth][:, None] > evidence[~truth]).mean()
    assert auc < 0.8 if is_safe else auc > 0.75


@with_control
@pytest.mark.parametrize("kind", [hr.LinearRegression, hr.LogisticRegression])
def test_the_coordinator_cannot_read_the_label_of_a_lone_validation_row(kind, is_safe):
    """It knows that one person with the hospital's flag is held back, and fits the flag to any
    moments that it is sent. In the control, those rows' moments are among them."""
    flags, held = (ROWS < 30) | (ROWS == N - 1), ROWS >= N - 400
    validation_loss = circuits.validation_loss

    def with_moments(loss, point):
        own = np.zeros((2, N))
        if labels := loss.labels:
            own = [labels.weights[1], labels.weights[1] * labels.values]
        loss.columns.moments(wide.widen(own))
        return validation_loss(loss, point)

    def readings(label):
        own = {"y": np.where(ROWS == N - 1, label, NOISE > 0), "v": held}
        sites = federation(own, hr.Policy(allow_few_columns=True), {"flag": flags * 1})
        control = patch.object(circuits, "validation_loss", with_moments)
        with nullcontext() if is_safe else control, sites.observe() as view:
            kind().fit(sites, "y", validation="v")
        seen = [event.values for event in view.messages(Revealed) if event.what == "moments"]
        slopes = np.abs([np.linalg.solve(moments[:, :-1], moments[:, -1])[0] for moments in seen])
        return slopes / flags.std()  # each is a gap between the mean labels with and without it

    assert (np.abs(readings(1) - readings(0)).max() > 1e-3) != is_safe


class TestCellsFromSeveralModels:
    """The label holder scores everybody under five models, and knows 40 people's cells."""

    NOISES = np.random.default_rng(8).normal(size=(N, 5))
    # Each label follows one of the partner's columns, as a column of the label holder's own might.
    PROXIES = ((CELLS - CELLS.mean()) / CELLS.std()).to_numpy() + NOISES

    def read(self, attempts, is_safe):
        policy = SCORING if is_safe else hr.Policy(actions=SCORING.actions, max_models_per_person=5)
        scores = []
        sites = federation({"y": NOISE}, policy)
        holder = sites.sites["insurer"]
        with suppress(hr.PolicyError):
            for model, label in attempts:  # the table is rewritten, so the job stays the same
                table = read_table(pd.DataFrame({"id": ROWS, "y": label}))
                holder.read = LoadedTable(table, policy)
                scores.append(model.fit(sites, "y").predict(sites))
        assert len(scores) == (1 if is_safe else 5)
        scores = np.transpose(scores)
        estimates = calibrated((scores - scores.mean(axis=0)) / scores.std(), ROWS[:40])[40:]
        return np.mean([explained(estimates[:, j], CELLS[c][40:]) for j, c in enumerate(CELLS)])

    @with_control
    @pytest.mark.parametrize("offset", [0, 1e12])
    @pytest.mark.slow
    def test_random_labels(self, offset, is_safe):
        read = self.read(
            [(hr.LinearRegression(), offset + noise) for noise in self.NOISES.T], is_safe
        )
        assert read < 0.22 if is_safe else read > 0.9

    @with_control
    def test_one_label_that_is_changed_a_little(self, is_safe):
        labels = TERM[:, None] + 0.05 * self.PROXIES
        read = self.read([(hr.LinearRegression(), label) for label in labels.T], is_safe)
        assert read < 0.22 if is_safe else read > 0.9

    @with_control
    @pytest.mark.slow
    def test_trees(self, is_safe):
        model = hr.BoostingRegressor(10, max_depth=3, max_bins=8, learning_rate=0.5)
        read = self.read([(model, proxy + TERM / 2) for proxy in self.PROXIES.T], is_safe)
        assert read < 0.22 if is_safe else read > 0.7


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_scores_are_on_a_fixed_grid_whatever_the_scale_of_the_label(scale):
    """Twelve 0/1 columns have 4,096 patterns, and an exact score tells which."""
    rng = np.random.default_rng(9)
    flags = pd.DataFrame(columns_of(rng.integers(0, 2, (N, 12))))
    sites = federation({"y": scale * (flags @ rng.normal(size=12) + NOISE)}, SCORING, flags)
    model = hr.LinearRegression().fit(sites, "y")
    scores, exact = model.predict(sites), model.open().predict(flags)
    assert (model.predict(sites) == scores).all()
    assert np.abs(scores - exact).max() < exact.std() / 150

    def alone(values):
        return (flags.assign(s=values).drop_duplicates().groupby("s").size() == 1).sum()

    assert alone(scores) < 0.25 * alone(exact)


@pytest.mark.parametrize("padding", ["constant", "copies", "no effect"])
def test_padding_does_not_get_a_lone_column_past_the_guard(padding):
    age = CELLS.age.to_numpy(float)
    extra = {"constant": (1, 2), "copies": (2 * age, age + 1), "no effect": (NOISE, NOISE[::-1])}
    partner = dict(zip("abc", (age, *extra[padding]), strict=True))
    own = {"y": age + 1e-3 * np.sin(ROWS)}
    model = hr.LinearRegression(1e-6).fit(federation(own, SCORING, partner), "y")
    with pytest.raises(hr.PolicyError, match="allow_few_columns"):
        model.predict(federation(own, SCORING, partner))
    allowed = hr.Policy(actions=SCORING.actions, allow_few_columns=True)
    assert explained(model.predict(federation(own, allowed, partner)), age) > 0.999


STATUS = ROWS % 5
PLAN = np.random.default_rng(10).choice(list("abcd"), N)


@pytest.mark.parametrize(
    "partner",
    [
        {"a": CELLS.income, "cents": 100 * CELLS.income, "plan": PLAN},
        {"band": pd.qcut(CELLS.income, 4, list("dbca")), "a": CELLS.income, "plan": PLAN},
        {"a": STATUS, "letter": np.array(list("cadbe"))[STATUS], "code": 3 * STATUS % 5},
    ],
    ids=["in cents", "in bands", "under other names"],
)
@with_control
def test_a_column_that_another_determines_does_not_count(partner, is_safe):
    """A ridge keeps them all. In the control, every column is taken to be distinct."""
    truth = np.asarray(partner["a"], float)
    sites = federation(
        {"y": truth / truth.std() + 0.1 * (PLAN == "a") + NOISE / 3}, SCORING, partner
    )
    if is_safe:
        with pytest.raises(hr.PolicyError, match="allow_few_columns"):
            hr.LinearRegression(1).fit(sites, "y").predict(sites)
        return
    target = "hedgerow.protocols.vertical.linear.design.distinct_columns"
    with patch(target, lambda columns: [at for at, _ in enumerate(columns)]):
        scores = hr.LinearRegression(1).fit(sites, "y").predict(sites)
    assert np.corrcoef(scores, truth)[0, 1] ** 2 > 0.9


@pytest.mark.parametrize("protocol", ["sealed", "two-party"])
def test_a_partner_with_one_flag_refuses_a_logistic_regression(protocol):
    """The label holder's coefficients would give the flag of the one person with both its own."""
    rows, rng = np.arange(600), np.random.default_rng(0)
    holder = pd.DataFrame({"id": rows, "a": rows < 30, "b": abs(rows - 44) < 16})
    partner = pd.DataFrame({"id": rows, "flag": rng.random(600) < 0.35})
    tables = {"bank": holder.assign(y=rng.random(600) < 0.4), "telco": partner}
    model = hr.LogisticRegression(protocol=protocol)
    with pytest.raises(hr.PolicyError, match=r"'telco'.*so few values"):
        model.fit(hr.simulate(tables, id="id", policy=hr.Policy()), "y")
    if protocol == "sealed":
        consenting = hr.simulate(tables, id="id", policy=hr.Policy(allow_few_columns=True))
        assert model.fit(consenting, "y").n_rows_ == 600
