"""What a label holder can read from the scores of vertical trees."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.protocols.vertical.columns import distinct_columns
from tests.helpers import outputs, patients
from tests.vertical.parties import divide, forest, small, tables

pytestmark = pytest.mark.filterwarnings("ignore:Site .* has merged")
BUCKETS = {"protocol": "buckets", "epsilon": 30}
FRAME = patients()
PROTOCOLS = pytest.mark.parametrize("protocol", [{}, BUCKETS], ids=str)


def policy(**settings):
    allowed = {"strategies": ("sealed", "buckets"), "max_column_epsilon": 30}
    return {"telco": hr.Policy(actions=("train", "predict"), **allowed | settings)}


def people(**others):
    """The label depends on the partner's `status`, and on its other columns if it has any."""
    rng, n = np.random.default_rng(0), 1500
    status = rng.integers(4, size=n)
    columns = {name: make(rng, status) for name, make in others.items()}
    risk = status - 1.5 + sum(x - x.mean() for x in columns.values())
    bank = pd.DataFrame({"id": range(n), "y": rng.logistic(size=n) < risk})
    return {"bank": bank, "telco": pd.DataFrame({"id": range(n), "status": status} | columns)}


def share_read(own, scores):
    """With 50 people whose status it knows, the label holder takes the nearest score's."""
    status, z = own["telco"].status.to_numpy(), scores[:, 1]
    return (status[:50][abs(z[50:, None] - z[:50]).argmin(axis=1)] == status[50:]).mean()


def real(rng, status):
    return rng.normal(size=len(status))


def constant(_, status):
    return 0 * status


def rare(rng, status):
    return 5 * (rng.random(len(status)) < 0.02)


def copied(_, status):
    return status


@pytest.mark.parametrize(
    "model", [small(n_estimators=10), small(n_estimators=10, **BUCKETS), forest(n_estimators=10)]
)
@pytest.mark.slow
def test_scores_give_away_a_lone_column_only_with_its_owners_consent(model):
    own = people()
    model.fit(hr.simulate(own, id="id", policy=policy()), "y")
    with pytest.raises(hr.PolicyError, match=r"'telco'.*allow_few_columns = true"):
        model.predict_proba(hr.simulate(own, id="id", policy=policy()))
    scores = model.predict_proba(hr.simulate(own, id="id", policy=policy(allow_few_columns=True)))
    assert share_read(own, scores) > 0.9


@pytest.mark.parametrize(
    ("others", "drop", "settings"),
    [
        (constant, (), {}),
        (rare, (), {}),
        (copied, (), {"max_features": 0.3}),
        (real, ("b", "c"), {}),
        (real, (), {"max_depth": 1, "learning_rate": 1e-3}),
    ],
)
@pytest.mark.slow
def test_the_guard_counts_the_columns_that_really_move_scores(others, drop, settings):
    sites = hr.simulate(people(b=others, c=others), id="id", policy=policy())
    model = small(n_estimators=10, **settings).fit(sites, "y", drop=drop)
    with pytest.raises(hr.PolicyError, match="allow_few_columns"):
        model.predict(sites)


def test_three_real_columns_need_no_consent():
    own = people(b=real, c=real)
    sites = hr.simulate(own, id="id", policy=policy())
    scores = small(n_estimators=10).fit(sites, "y").predict_proba(sites)
    assert share_read(own, scores) < 0.75


def graded(n_columns, n_levels, n=3000):
    """The partner's columns have a few even levels, and all bear on the label."""
    rng = np.random.default_rng(0)
    cells = pd.DataFrame(rng.integers(n_levels, size=(n, n_columns))).add_prefix("x")
    y = cells @ rng.uniform(1, 2, n_columns) + rng.normal(size=n)
    return {"bank": pd.DataFrame({"id": range(n), "y": y}), "telco": cells.assign(id=range(n))}


@pytest.mark.parametrize(
    ("n_columns", "n_levels", "is_refused"),
    [(3, 6, True), (8, 2, True), (12, 8, False)],
    ids=["control, few columns", "control, few bins", "as built"],
)
@pytest.mark.slow
def test_a_score_does_not_single_out_a_combination_of_buckets(n_columns, n_levels, is_refused):
    """The label holder knows the trees, so it can score combinations and keep those that fit."""
    own = graded(n_columns, n_levels)
    sites = hr.simulate(own, id="id", policy=policy())
    model = hr.BoostingRegressor(40, max_depth=3, learning_rate=0.3, **BUCKETS).fit(sites, "y")
    if is_refused:
        with pytest.raises(hr.PolicyError, match=r"28 bits.*allow_few_columns"):
            model.predict(sites)
        sites = hr.simulate(own, id="id", policy=policy(allow_few_columns=True))
    scores, truth = model.predict(sites), own["telco"].drop(columns="id")
    tried = np.random.default_rng(1).integers(n_levels, size=(5000, n_columns))
    listed = model.open().predict(pd.DataFrame(tried, columns=truth.columns))
    read = (tried[abs(scores[:500, None] - listed).argmin(axis=1)] == truth[:500]).all(axis=1)
    assert read.mean() > 0.5 if is_refused else read.mean() < 0.05


def test_the_refusal_says_that_another_partner_counts_as_one_column():
    own = people(b=real, c=real, d=real)
    own |= {"telco": own["telco"][["id", "status"]], "shop": own["telco"].drop(columns="status")}
    sites = hr.simulate(own, id="id", policy=policy())
    model = small(n_estimators=10, **BUCKETS).fit(sites, "y")
    with pytest.raises(hr.PolicyError, match=r"need three.*another partner counts as one column"):
        model.predict(sites)


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
@pytest.mark.slow
def test_fits_that_are_cut_short_do_not_show_a_category_without_events(is_safe):
    own = {site: table[:400].copy() for site, table in people(b=real, c=real).items()}
    is_member = ~own["bank"].y & (own["bank"].id < 100)
    own["telco"]["kind"] = np.where(is_member, "no events", "other")
    lifted = {} if is_safe else {"max_models_per_person": 14, "max_scores_per_person": 14}
    sites = hr.simulate(own, id="id", policy=policy(**lifted))

    def scores():
        with pytest.warns(UserWarning, match="cut short"):
            return logit(hr.LogisticRegression().fit(sites, "y").predict_proba(sites)[:, 1])

    first = scores()
    if is_safe:
        with pytest.raises(hr.PolicyError, match="2 different models"):
            scores()
        return
    # The gap has a deviation of 0.014, so fourteen are all but never this close.
    fits = np.array([first, *(scores() for _ in range(13))])
    assert np.ptp(fits[:, is_member].mean(axis=1) - fits[:, ~is_member].mean(axis=1)) > 0.004


@PROTOCOLS
@pytest.mark.parametrize("loss", ["softmax", "squared_error"])
@pytest.mark.slow
def test_scoring_again_gives_the_same_nearest_step(protocol, loss):
    frame = patients(loss)
    model = small(loss, **protocol).fit(divide(frame, 3), "y")
    first, second = (outputs(model, divide(frame, 3)) for _ in "ab")
    assert (first == second).all()
    if loss == "squared_error":
        step = model.model_.label.scale / 1024
        steps = (first - model.model_.label.base[0]) / step
        assert steps == pytest.approx(np.rint(steps), abs=1e-6)
        assert step / 4 < abs(first - model.open().predict(frame)).max() < step / 2 + 1e-5


@pytest.mark.parametrize(
    "model",
    [small(n_estimators=10, **BUCKETS), hr.LogisticRegression()],
    ids=["buckets", "linear"],
)
@pytest.mark.slow
def test_training_again_on_the_same_tables_makes_no_new_model(model, tmp_path):
    own, rules = people(b=real, c=real), policy(allow_few_columns=True)

    def sites(**changed):
        return hr.simulate(own | changed, id="id", policy=rules, folder=tmp_path)

    for seed in range(4):
        shuffled = sites(bank=own["bank"].sample(frac=1, random_state=seed))
        model.fit(shuffled, "y").predict(sites(bank=own["bank"][:100]))
    model.fit(sites(bank=own["bank"].assign(y=own["bank"].y ^ (own["bank"].id < 50))), "y")
    for score in (model.predict, model.evaluate):
        with pytest.raises(hr.PolicyError, match=r"2 different models.*max_models_per_person = 2"):
            score(sites())
    assert len(model.predict(sites(bank=own["bank"][100:]))) == 1400


def test_a_person_is_scored_five_times_over_all_models_and_restarts(tmp_path):
    models = [small(**options).fit(divide(FRAME), "y") for options in ({}, BUCKETS)]
    models.append(hr.LogisticRegression().fit(divide(FRAME), "y"))
    rules = policy(allow_few_trees=True, allow_few_columns=True, max_models_per_person=3)

    def asking(*ids):
        own = tables(FRAME)
        own["bank"] = own["bank"].loc[list(ids)]
        return hr.simulate(own, id="id", policy=rules, folder=tmp_path)

    for model in [*models, models[0]]:
        assert len(model.predict(asking(7))) == 1
    assert models[1].evaluate(asking(*range(40)))["rows"] == 40
    for model in models:
        with pytest.raises(hr.PolicyError, match="max_scores_per_person = 6"):
            model.predict(asking(7, 100))
    for _ in range(5):  # the refused batches did not count for the other person
        assert len(models[0].predict(asking(100))) == 1


def test_the_order_of_a_keys_columns_makes_no_new_person(tmp_path):
    own = {name: table.assign(branch=table.id % 7) for name, table in tables(FRAME).items()}
    model = small().fit(hr.simulate(own, id=["id", "branch"]), "y")
    rules = policy(allow_few_trees=True, allow_few_columns=True, max_scores_per_person=1)
    model.predict(hr.simulate(own, id=["id", "branch"], policy=rules, folder=tmp_path))
    with pytest.raises(hr.PolicyError, match="max_scores_per_person"):
        model.predict(hr.simulate(own, id=["branch", "id"], policy=rules, folder=tmp_path))


def test_the_quota_is_for_the_person_whom_the_partners_study_declares(tmp_path):
    own = tables(FRAME)
    model = small().fit(hr.simulate(own, id="id"), "y")
    own["telco"]["holder"] = own["telco"].id // 10
    (tmp_path / "study.toml").write_text('id = "id"\nperson = "holder"\n')
    rules = policy(allow_few_trees=True, allow_few_columns=True, max_scores_per_person=1)

    def score(*ids):
        asked = own | {"bank": own["bank"].loc[list(ids)]}
        study = {"telco": tmp_path / "study.toml"}
        model.predict(hr.simulate(asked, id="id", policy=rules, study=study, folder=tmp_path))

    score(10, 11)
    score(20)
    with pytest.raises(hr.PolicyError, match="max_scores_per_person"):
        score(12)


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
@pytest.mark.slow
def test_a_sealed_forest_that_is_trained_again_is_another_model(is_safe):
    rules = policy(max_models_per_person=1 if is_safe else 2)
    sites = hr.simulate(people(b=real, c=real), id="id", policy=rules)
    first, second = (forest(n_estimators=10).fit(sites, "y") for _ in range(2))
    scores = first.predict_proba(sites)
    if is_safe:
        with pytest.raises(hr.PolicyError, match="2 different models"):
            second.predict_proba(sites)
    assert np.array_equal((first if is_safe else second).predict_proba(sites), scores) == is_safe


def test_a_dropped_label_still_tells_models_apart():
    own = people(b=real, c=real)

    def lineage(bank):
        sites = hr.simulate(own | {"bank": bank}, id="id", policy=policy())
        return hr.LogisticRegression().fit(sites, "y", drop="y").model_.parts["telco"].lineage

    assert (
        lineage(own["bank"])
        == lineage(own["bank"])
        != lineage(own["bank"].assign(y=~own["bank"].y))
    )


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
@pytest.mark.parametrize(
    "second",
    [{"drop": "b"}, {"drop": "proxy"}, {"categorical": ["b"]}],
    ids=["the partner's column", "the label holder's column", "read as categories"],
)
@pytest.mark.slow
def test_two_models_do_not_show_the_column_in_which_they_differ(second, is_safe):
    own, rng = people(**dict.fromkeys("cdefg", real)), np.random.default_rng(1)
    own["telco"]["b"] = b = rng.integers(2 + ("categorical" in second), size=1500)
    proxy = b + rng.normal(size=1500)
    y = own["telco"][list("cdefg")].sum(axis=1) + (b == 1) + proxy + rng.normal(size=1500) / 9
    own["bank"] = own["bank"].assign(y=y, proxy=proxy)
    sites = hr.simulate(
        own, id="id", policy=policy(**{} if is_safe else {"max_models_per_person": 2})
    )

    def term(drop=(), categorical=()):
        model = hr.LinearRegression(categorical_features=categorical).fit(sites, "y", drop=drop)
        return model.predict(sites) - model.model_.parts["bank"].scores(read_table(own["bank"]))[0]

    scores = term()
    if is_safe:
        with pytest.raises(hr.PolicyError, match="max_models_per_person = 2"):
            term(**second)
    else:
        scores -= term(**second)
    read = np.corrcoef(scores, b == 1)[0, 1] ** 2
    assert read < 0.2 if is_safe else read > 0.9


@pytest.mark.parametrize("n_columns", [5, 6])
@pytest.mark.slow
def test_three_classes_need_six_columns(n_columns):
    own = people(**dict.fromkeys("bcdef"[: n_columns - 1], real))
    own["bank"]["y"] = pd.qcut(own["telco"].drop(columns="id").sum(axis=1), 3, list("xyz"))
    sites = hr.simulate(own, id="id", policy=policy())
    model = small(n_estimators=10, max_features=0.5).fit(sites, "y")
    with (
        pytest.raises(hr.PolicyError, match="allow_few_columns") if n_columns < 6 else nullcontext()
    ):
        assert model.predict_proba(sites).shape == (1500, 3)


@pytest.mark.slow
def test_rescaled_and_renamed_copies_do_not_count():
    own = people(b=real, c=real)
    own["telco"] = own["telco"].assign(d=lambda t: -12 * t.b, e=lambda t: t.c / 30)
    own["telco"]["f"] = np.array(list("cadb"))[own["telco"].status]
    model = small(n_estimators=20, max_features=0.4).fit(hr.simulate(own, id="id"), "y")
    part = model.model_.parts["telco"]
    assert (part.n_used_columns, part.n_varying) == (6, 3)


@pytest.mark.parametrize("n", [100, 30_000])
def test_columns_that_are_only_related_all_count(n):
    """Though the rows are sorted, and most people lack the last two."""
    rng = np.random.default_rng(0)
    x, is_known = np.sort(rng.normal(size=n)), rng.random(n) < 0.3
    related = [x, x + rng.normal(size=n) / 3, x + rng.normal(size=n) > 0, rng.integers(3, size=n)]
    related += [np.where(is_known, rng.normal(size=n), np.nan) for _ in "ab"]
    assert distinct_columns(related) == list(range(6))
    assert distinct_columns([x > 0, *related, np.exp(x), 0 * x]) == list(range(1, 7))
