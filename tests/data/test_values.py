"""A value has one meaning in rules, at every site and in prediction."""

import logging
import warnings
from datetime import date

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import hedgerow as hr
from hedgerow.cli.main import app
from hedgerow.data.ids import IdKind
from hedgerow.data.preparation import Condition, Preparation
from hedgerow.data.values import places_of
from hedgerow.errors import DataError, HedgerowError
from hedgerow.runtime.sources import LoadedTable

YES_NO = {"yes": "Y", "no": "N"}


def people(n=300, seed=0):
    rng = np.random.default_rng(seed)
    smokes, ward = rng.random(n) < 0.5, rng.integers(1, 3, n)
    return pd.DataFrame(
        {
            "age": rng.integers(20, 90, n).astype(float),
            "chol": rng.normal(240, 30, n).round(),
            "smoker": np.where(smokes, "yes", "no"),
            "ward": [f"0{code}" for code in ward],
            "y": np.where(rng.random(n) < 0.1 + 0.5 * smokes + 0.3 * (ward == 1), "yes", "no"),
        }
    )


def boosting(**options):
    return hr.BoostingClassifier(3, max_depth=2, learning_rate=0.5, **options)


def three(frame, **changes):
    return hr.simulate({"a": frame[:100], "b": frame[100:200], "c": frame[200:].assign(**changes)})


def findings(sites):
    _, job = boosting()._job(sites, "y")
    return sites.check(job)


@pytest.fixture(scope="module")
def model():
    return boosting().fit(three(people()), "y")


@pytest.fixture
def register(tmp_path):
    path = tmp_path / "site.csv"
    path.write_bytes(
        b"\xef\xbb\xbfmrn,phone,out,gone,said,sex,chol,zero\r\n"
        b"000001,+447400123456,1,TRUE,Y,F,-999.0,0\r\n"
        b"000002,+447400123457,0,FALSE,N,M,231.5,0\r\n"
        b"000030,+447400123458,0,FALSE,N,M,180.0,0\r\n"
    )
    return path


@pytest.mark.parametrize("marks", [None, {}], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("column", "listed"),
    [
        ("mrn", ["000001", "999999", "X17"]),
        ("mrn", [1]),
        ("phone", ["+447400123456"]),
        ("phone", [447400123456]),
        ("out", [True]),
        ("out", ["yes"]),
        ("gone", [1]),
        ("said", [True]),
        ("chol", ["-999"]),
    ],
)
def test_whoever_opted_out_is_left_out(register, column, listed, marks):
    table = Preparation(keep={column: Condition(none_of=listed)}).read(register, ["mrn"], marks)
    assert table["mrn"].levels == ("000002", "000030")


def test_an_opt_out_list_may_name_only_absent_ids(register):
    assert Preparation(keep={"mrn": Condition(none_of=["000099"])}).read(register, ()).n_rows == 3


def test_an_opt_out_list_goes_by_the_declared_kind_of_id(tmp_path):
    frame = people(60).assign(phone=[f"+44 7400 1234{i:02}" for i in range(60)])
    (tmp_path / "p.toml").write_text(
        'min_sites = 1\nactions = ["stats"]\n[keep]\nphone = { none_of = ["07400123401"] }'
    )
    study = {"person": "phone", "ids": {"phone": {"kind": "phone", "region": "GB"}}}
    sites = hr.simulate([frame], policy=tmp_path / "p.toml", study=study)
    assert sites.sites["site1"].read(()).n_rows == 59


@pytest.mark.parametrize(
    "rules",
    [
        {"keep": {"mrn": Condition(none_of=["withdrawn"])}},
        {"keep": {"gone": Condition(none_of=["withdrawn"])}},
        {"keep": {"sex": Condition(one_of=[0])}},
        {"keep": {"chol": Condition(none_of=[True])}},
        {"recode": {"sex": {"1": "male"}}},
        {"recode": {"chol": {"high": 300}}},
    ],
)
def test_a_rule_that_could_never_match_is_an_error(register, rules):
    with pytest.raises(DataError, match="lists for it can match"):
        Preparation(**rules).read(register, ())


def test_recoding_goes_by_value_and_may_empty_a_column(register):
    table = Preparation(recode={"chol": {"-999": ""}, "zero": {"0": ""}}).read(register, ())
    np.testing.assert_array_equal(table["chol"].values, [np.nan, 231.5, 180])
    assert table["zero"].kind == "empty"


@pytest.mark.parametrize(
    ("texts", "names", "places"),
    [
        (["1", "2.0", "+3"], ["1.0", "02", "3"], [0, 1, 2]),
        (["Y", "FALSE", "1.0", "?"], ["no", "unknown", "yes"], [2, 0, 2, -1]),
        (["0", "no"], ["F", "M"], [-1, -1]),
        (["yes"], ["0", "1", "2"], [-1]),
        (["389", "0389", "00389"], ["0389", "389"], [1, 0, -1]),
        (["1", "1.0"], ["1", "1.0"], [0, 1]),  # as an earlier model may have them
    ],
)
def test_spellings_match_only_where_they_are_one_value(texts, names, places):
    assert places_of(texts, names) == places


@pytest.mark.parametrize(
    "change",
    [
        {"smoker": lambda f: f.smoker.map(YES_NO)},
        {"smoker": lambda f: f.smoker == "yes"},
        {"smoker": lambda f: (f.smoker == "yes") * 1.0},
        {"ward": lambda f: f.ward.astype(int)},
    ],
)
def test_prediction_knows_other_spellings(model, change):
    rows = people(50, 1)
    np.testing.assert_array_equal(
        model.predict_proba(rows.assign(**change)), model.predict_proba(rows)
    )


@pytest.mark.parametrize("kind", [bool, int])
def test_a_model_of_numbered_flags_reads_words(kind):
    rows = people()
    numbered = rows.assign(smoker=(rows.smoker == "yes").astype(kind))
    fitted = boosting().fit(numbered, "y")
    np.testing.assert_array_equal(fitted.predict_proba(rows), fitted.predict_proba(numbered))


@pytest.mark.parametrize(
    "estimator",
    [boosting(), hr.LogisticRegression(), hr.ForestClassifier(3, strategy="local")],
    ids=["joint", "linear", "local"],
)
@pytest.mark.parametrize("flags", [YES_NO, {"yes": "Yes", "no": "No"}])
def test_sites_that_spell_differently_agree(estimator, flags):
    frame = people()
    odd = three(
        frame,
        y=lambda f: f.y.map(flags),
        smoker=lambda f: f.smoker.map(flags),
        ward=lambda f: f.ward.str[1] + ".0",
    )
    estimator.fit(odd, "y")
    assert list(estimator.classes_) == ["no", "yes"]
    assert [len(feature.categories) for feature in estimator.model_.features] == [0, 0, 2, 2]
    assert roc_auc_score(frame.y, estimator.predict_proba(frame)[:, 1]) > 0.7


def test_a_small_sites_spelling_of_the_label_is_no_small_class():
    frame = people(220)
    tables = [frame[:100], frame[100:200], frame[200:].assign(y=lambda f: f.y.map(YES_NO))]
    fitted = boosting().fit(hr.simulate(tables, study={"label": "y"}))
    assert list(fitted.classes_) == ["no", "yes"] and fitted.n_rows_ == 220


def test_codes_that_a_site_tells_apart_by_zeros_stay_apart():
    frame = people().assign(ward=lambda f: f.ward.map({"01": "0389", "02": "389"}))
    assert boosting().fit(three(frame), "y").model_.features[3].categories == ("0389", "389")


@pytest.mark.parametrize(
    "change",
    [
        {"smoker": lambda f: f.smoker.map({"yes": "ja", "no": "nein"})},
        {"age": np.nan},
        {"chol": lambda f: f.chol / 38.67},
    ],
)
def test_a_column_that_has_changed_is_refused_but_one_row_never_is(model, change):
    rows, (name,) = people(100, 1).assign(**change), change
    with pytest.raises(DataError, match=f"Column '{name}'"):
        model.predict(rows)
    with pytest.raises(HedgerowError, match=f"Column '{name}'"):
        model.evaluate(hr.simulate([people(), rows]))
    with warnings.catch_warnings(action="ignore" if name == "smoker" else "error"):
        assert len(model.predict(rows[:1])) == 1
    with pytest.warns(UserWarning, match=name):
        spared = hr.simulate([rows], study={"label": "y", "unchecked": name}, models=[model])
        assert model.evaluate(spared)["rows"] == 100


def test_a_column_can_be_unchecked_in_python():
    fitted = boosting().fit(people(), "y").uncheck("age")
    with pytest.warns(UserWarning, match="'age' is mostly blank"):
        assert len(fitted.predict(people().assign(age=np.nan))) == 300


def test_what_is_stored_does_not_show_a_few_rows(model):
    frame = people()
    frame.loc[:2, ["age", "chol"]] = [np.nan, -1e6]
    changed = boosting().fit(frame, "y").model_.features
    assert [feature.usual for feature in changed] == [
        feature.usual for feature in model.model_.features
    ]
    frame.loc[:40, "age"] = np.nan
    assert boosting().fit(frame, "y").model_.features[0].usual.blanks == 0.1


@pytest.mark.parametrize(
    "change",
    [
        {"chol": np.nan},
        {"chol": 0.0},
        {"age": lambda f: f.age.where(f.index % 4 > 0, -999)},
        {"smoker": lambda f: f.smoker.map({"yes": "ja", "no": "nein"})},
    ],
)
def test_a_site_that_differs_is_warned_and_still_trains(change):
    sites, (name,) = three(people(), **change), change
    assert any(f"site 'c', column '{name}'" in warning for warning in findings(sites).warnings)
    with pytest.warns(UserWarning, match=f"site 'c', column '{name}'"):
        fitted = boosting().fit(sites, "y")
    with warnings.catch_warnings(action="ignore"):
        assert fitted.evaluate(sites)["rows"] == 300


@pytest.mark.parametrize(
    "change",
    [{"chol": lambda f: f.chol / 38.67}, {"y": lambda f: f.y.map({"yes": "pos", "no": "neg"})}],
)
def test_other_units_and_other_classes_are_refused_by_check_too(change):
    sites, (name,) = three(people(), **change), change
    refusals = findings(sites).refusals
    assert list(refusals) == ["c"] and f"'{name}'" in refusals["c"]
    with pytest.raises(HedgerowError, match=f"'{name}'"):
        boosting().fit(sites, "y")
    alike = findings(three(people()))
    assert alike.is_ready and not alike.warnings


def labelled(*codings, **options):
    tables = [people(200, seed) for seed in range(len(codings))]
    pairs = zip(tables, codings, strict=True)
    return hr.simulate(
        [table.assign(y=np.resize(classes, 200)) for table, classes in pairs], **options
    )


@pytest.mark.parametrize("study", [None, {"label": "y"}], ids=["plain", "floor"])
@pytest.mark.parametrize(
    "codings",
    [
        [["yes", "no"], ["case", "control"]],
        [["yes", "no"], ["dead", "alive"]] * 2,
        [["yes", "no"], ["case", "control"], ["pos", "neg"]],
        [["yes", "no"], ["yes", "no"], ["control"]],
        [[0, 1], [1, 2]],
        [[0, 1], [0, 1], [-1, 1]],
        [[0] * 15 + [1], [0] * 15 + [1], [1] * 15 + [2]],
        [[0, 1, 2], [1, 2, 3]],
        [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]],
        [["low", "mid", "high"], ["L", "M", "H"]],
    ],
    ids=str,
)
def test_a_label_that_is_coded_in_several_ways_is_refused(codings, study):
    sites = labelled(*codings, study=study)
    refusals = findings(sites).refusals.values()
    assert refusals and all("coded another way" in refusal for refusal in refusals)
    with pytest.raises(HedgerowError, match=r'columns\."y"\.categories') as refusal:
        boosting().fit(sites, "y")
    assert "uncheck" not in str(refusal.value)


@pytest.mark.parametrize(
    "codings",
    [
        [[0], [1], [2]],
        [[0, 1], [1], [0]],
        [[0, 1], [1, 2], [0, 2]],
        [[0, 1], [2, 3], [4, 5], [6, 7]],
        [["walk", "jog"], ["walk", "sit", "stand"], ["walk", "jog", "sit"], ["stand"]],
        [["yes", "no"], ["yes", "no", "maybe", "unknown"]],
        [[0] * 90 + [1] * 9 + [2], [0] * 90 + [2] * 9 + [1]],
    ],
    ids=str,
)
def test_classes_that_are_unevenly_spread_are_neither_refused_nor_warned_of(codings):
    found = findings(labelled(*codings))
    assert found.is_ready and not found.warnings


def test_classes_that_look_like_two_codings_can_be_declared():
    study = {"label": "y", "columns": {"y": {"categories": [0, 1, 2]}}}
    assert list(boosting().fit(labelled([0, 1], [1, 2], study=study)).classes_) == [0, 1, 2]


@pytest.mark.parametrize("study", [None, {"label": "y"}], ids=["plain", "floor"])
@pytest.mark.parametrize("stray", ["case", "maybe"])
def test_one_row_at_another_site_does_not_avert_a_refusal(stray, study):
    mixed = [stray, *["yes", "no"] * 100]
    found = findings(labelled(mixed, ["yes", "no"], ["case", "control"], study=study))
    assert list(found.refusals) == ["site3"]


def test_a_site_that_is_added_to_a_forest_must_code_the_label_alike():
    forest = hr.ForestClassifier(2, strategy="local").fit(labelled([0, 1], [0, 1]), "y")
    with pytest.raises(HedgerowError, match="coded another way"):
        hr.add_sites(forest, hr.simulate({"new": people(200).assign(y=[1, 2] * 100)}))


FLAGS = {"numbers": (0, 1), "booleans": (False, True), "letters": ("F", "T")}
FLAG_SCHEMAS = [{"categories": ["no", "yes"]}, {"categories": [0, 1]}, {"range": [0, 1]}]


def respelt(frame, words):
    spelling = dict(zip(["no", "yes"], words, strict=True))
    return frame.assign(smoker=frame.smoker.map(spelling), y=frame.y.map(spelling))


@pytest.mark.parametrize(
    "estimator",
    [
        boosting(),
        hr.ForestClassifier(3),
        hr.ForestClassifier(3, strategy="local"),
        hr.LogisticRegression(),
    ],
    ids=["boosting", "forest", "local", "linear"],
)
def test_flags_written_in_several_ways_train_the_model_of_clean_files(estimator):
    clean = [people(100, seed) for seed in range(4)]
    mixed = hr.simulate([*map(respelt, clean, FLAGS.values()), clean[-1]])
    expected = estimator.fit(hr.simulate(clean), "y").model_.digest()
    assert findings(mixed).is_ready
    assert estimator.fit(mixed, "y").model_.digest() == expected


@pytest.mark.parametrize("domain", FLAG_SCHEMAS, ids=str)
@pytest.mark.parametrize("words", [("no", "yes"), ("N", "Y"), ("FALSE", "TRUE")], ids=str)
def test_a_private_job_reads_flags_however_they_are_written(domain, words, tmp_path):
    frame, read = people()[["smoker", "y"]], []
    schema = {"columns": {"smoker": domain, "y": {"categories": [0, 1]}}}
    _, job = hr.LogisticRegression(epsilon=1, schema=schema)._job(frame, "y")
    for spelling in (words, (0, 1)):
        respelt(frame, spelling).to_csv(tmp_path / "site.csv", index=False)
        table = job.read_table(LoadedTable(tmp_path / "site.csv", None))
        read.append([table[name].values for name in frame])
    np.testing.assert_array_equal(*read)


def test_numbers_that_are_no_flags_are_refused_beside_flags():
    sites = three(people(), smoker=np.resize([1, 2], 100))
    assert not findings(sites).is_ready
    with pytest.raises(HedgerowError, match="'smoker' holds other numbers than 0 and 1"):
        boosting().fit(sites, "y")


@pytest.mark.parametrize("words", [(0, 1), (False, True)])
def test_a_site_that_is_added_to_a_forest_may_write_flags_otherwise(words):
    forest = hr.ForestClassifier(3, strategy="local").fit(hr.simulate({"a": people()}), "y")
    new = respelt(people(seed=1), words)
    added = hr.add_sites(forest, hr.simulate({"b": new}))
    alone = hr.ForestClassifier(3, strategy="local").fit(hr.simulate({"b": new}), "y")
    assert list(added.classes_) == ["no", "yes"]
    mean = (forest.predict_proba(new) + alone.predict_proba(new)) / 2
    np.testing.assert_allclose(added.predict_proba(new), mean, atol=1e-6)


def ages(*ranges, **options):
    rng = np.random.default_rng(0)
    tables = [people(seed=n).assign(age=rng.integers(*ages, 300)) for n, ages in enumerate(ranges)]
    return hr.simulate(tables, **options)


def test_another_population_is_told_from_other_units_by_its_spread():
    found = findings(ages((40, 90), (40, 90), (1, 8)))
    assert found.is_ready and "another population" in found.warnings[0]
    in_months = [(40, 90), (480, 1080)]
    remedy = 'a file with `label = "y"` and `unchecked = ["age"]`'
    assert remedy in findings(ages(*in_months)).refusals["site2"]
    assert findings(ages(*in_months, study={"label": "y", "unchecked": ["age"]})).is_ready


@pytest.mark.parametrize(
    "estimator",
    [
        boosting(),
        hr.ForestClassifier(3, strategy="local"),
        hr.LogisticRegression(),
        hr.LogisticRegression(epsilon=100),
    ],
    ids=["joint", "local", "linear", "private"],
)
def test_a_model_reads_later_files_as_training_was_told_to(estimator, tmp_path):
    n, day = np.arange(300), pd.Timestamp("2024-01-01")
    frame = pd.DataFrame({"pay": (n * 37 % 300) * 10.0, "seen": day + pd.to_timedelta(n, "D")})
    frame["y"] = (frame.pay > 1500) ^ (n % 7 == 0) | (n > 200)
    frame.loc[::5, "pay"] = np.nan
    written = {"sep": ";", "decimal": ",", "na_rep": "-999", "date_format": "%d/%m/%Y"}
    frame.to_csv(tmp_path / "train.csv", index=False, **written)
    if estimator.epsilon:
        days = [day.date(), date(2024, 12, 31)]
        domains = {"pay": {"range": [0, 3000]}, "seen": {"range": days}}
        estimator.set_params(schema={"columns": domains | {"y": {"categories": [False, True]}}})
    source = hr.Source(tmp_path / "train.csv", missing=-999, decimal=",", day_first=True)
    estimator.fit(source, "y").save(tmp_path / "model.json")
    loaded = hr.load(tmp_path / "model.json")
    for row, pay in [("-999;01/09/2024", np.nan), ("2.500;01/09/2024", 2500)]:
        (tmp_path / "one.csv").write_text(f"pay;seen\n{row}\n")
        meant = pd.DataFrame({"pay": [pay], "seen": [pd.Timestamp("2024-09-01")]})
        np.testing.assert_array_equal(
            loaded.predict_proba(tmp_path / "one.csv"), estimator.predict_proba(meant)
        )
    assert loaded.model_.features[0].usual.missing == (-999,)


def test_a_code_for_missing_is_remembered_only_if_every_site_declares_it():
    frame = people().assign(age=lambda f: f.age.where(f.index % 4 > 0, -999))
    tables = [hr.Source(frame[:150], missing=[-999, 50]), hr.Source(frame[150:], missing="-999")]
    fitted = boosting().fit(hr.simulate(tables), "y")
    assert fitted.model_.features[0].usual.missing == (-999,)
    blank = frame.replace(-999, np.nan)
    assert fitted.evaluate(hr.simulate([frame])) == fitted.evaluate(hr.simulate([blank]))


@pytest.mark.parametrize(
    "estimator", [boosting(), hr.LogisticRegression()], ids=["trees", "linear"]
)
def test_a_vertical_site_scores_with_the_code_for_missing_that_it_trained_with(estimator):
    tables = halves(people().assign(chol=lambda f: f.chol.where(f.y == "yes", -999)))
    declared = tables | {"telco": hr.Source(tables["telco"], missing=-999)}
    estimator.fit(hr.simulate(declared, id="id"), "y")
    chances = [
        estimator.predict_proba(hr.simulate(sources, id="id")) for sources in (tables, declared)
    ]
    np.testing.assert_array_equal(*chances)


def test_a_declared_weight_that_serves_as_a_feature_is_noted():
    sites = hr.simulate([people()], study={"label": "y", "weight": "chol"})
    with pytest.warns(UserWarning, match="'chol' is used as a feature.*a weight"):
        boosting().fit(sites, "y", sample_weight=None)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("rows.csv", "Give --out."),
        ("--out p.csv", "Give the file of rows to predict for."),
        ("rows.csv --day-first --month-first", "Give --day-first or --month-first, not both."),
    ],
)
def test_predict_names_only_what_is_wrong(given, complaint):
    result = CliRunner().invoke(app, ["predict", "model.json", *given.split()])
    assert str(result.exception) == complaint


DOMAINS = {"chol": {"range": [2, 12]}, "y": {"categories": ["yes", "no"]}}


def test_the_study_refuses_other_units_but_under_an_epsilon_only_the_log_hears(caplog):
    sites = hr.simulate([people()[["chol", "y"]]], study={"label": "y", "columns": DOMAINS})
    with pytest.raises(HedgerowError, match="'chol' is mostly outside the study's range"):
        boosting().fit(sites)
    with caplog.at_level(logging.WARNING):
        private = hr.LogisticRegression(epsilon=5).fit(sites)
    assert "'chol' is mostly outside" in caplog.text and "outside" not in str(private.notes_)


def test_private_classes_are_in_a_studys_order_and_a_schemas_are_sorted():
    frame = people()[["chol", "y"]].assign(chol=lambda f: f.chol / 40)
    sites = hr.simulate([frame], study={"label": "y", "columns": DOMAINS})
    assert list(hr.LogisticRegression(epsilon=5).fit(sites).classes_) == ["yes", "no"]
    plain = hr.LogisticRegression(epsilon=5, schema={"columns": DOMAINS})
    assert list(plain.fit(frame, "y").classes_) == ["no", "yes"]
    assert list(plain.fit(frame, "y", positive="no").classes_) == ["yes", "no"]


def halves(frame, ours=str, theirs=str):
    ids = frame.index.to_series()
    bank = frame[["age", "y"]].assign(id=ids.map(ours))
    telco = frame[["chol", "smoker", "ward"]].assign(id=ids.map(theirs))
    return {"bank": bank, "telco": telco}


@pytest.mark.parametrize("way", ["joint", "local", "linear", "vertical"])
def test_the_positive_class_comes_second(way):
    frame = people().assign(y=lambda f: np.where(f.age > 60, "bad", "good"))
    sites = hr.simulate(halves(frame), id="id") if way == "vertical" else three(frame)
    estimator = {
        "local": hr.ForestClassifier(3, strategy="local"),
        "linear": hr.LogisticRegression(),
    }.get(way) or boosting(monotonic_cst={"age": 1})
    estimator.fit(sites, "y", positive="BAD")
    chances = estimator.predict_proba(sites if way == "vertical" else frame)
    assert list(estimator.classes_) == ["good", "bad"]
    assert roc_auc_score(frame.y == "bad", chances[:, 1]) > 0.9
    with pytest.raises(HedgerowError, match="not a class"):
        estimator.fit(sites, "y", positive="poor")


@pytest.mark.parametrize("kind", ["category", str])
def test_classes_of_5_and_10_are_ordered_as_numpy_orders_them(kind):
    frame = people()
    y = frame.pop("y").map({"no": 5, "yes": 10}).astype(kind)
    fitted = boosting().fit(frame, y)
    assert list(fitted.classes_) == list(np.unique(y))
    assert roc_auc_score(y, fitted.predict_proba(frame)[:, 1]) > 0.7


def test_one_row_of_dates_is_read_in_the_order_of_training(tmp_path):
    days = pd.date_range("2024-01-01", periods=200)
    frame = pd.DataFrame({"seen": days.strftime("%d/%m/%Y"), "y": days.month > 3})
    frame.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "one.csv").write_text("seen\n01/06/2024\n")
    assert boosting().fit(tmp_path / "train.csv", "y").predict(tmp_path / "one.csv") == [True]


def test_a_column_that_the_study_replaces_is_not_read_raw_in_silence():
    study = hr.Study(label="y", derive={"age": "age + 10"})
    fitted = boosting().fit(hr.simulate([people()], study=study))
    with pytest.warns(UserWarning, match="'age' was derived"):
        fitted.predict(people(1))
    with warnings.catch_warnings(action="error"):
        assert len(fitted.predict(study.apply(people(1)))) == 1


@pytest.mark.parametrize(
    ("kind", "same", "other"),
    [
        (IdKind("phone", "GB"), ["+44 7400 123456", "07400123456", "447400123456.0"], "7400123457"),
        (IdKind("phone"), ["+14155552671", "14155552671", "001 (415) 555-2671"], "+14155552672"),
        (IdKind("email"), ["Ann@Example.org ", "ann@example.org"], "a.nn@example.org"),
        (IdKind("code"), ["000420", "420", "420.0", "+420"], "42"),
        (IdKind("code"), ["AB007", "ab7"], "AB70"),
    ],
)
def test_declared_ids_have_one_form(kind, same, other):
    assert len(set(kind.forms(same))) == 1 and kind.forms([other])[0] not in kind.forms(same)


PROTOCOLS = pytest.mark.parametrize(
    "estimator",
    [
        hr.BoostingClassifier(10, max_depth=2),
        hr.BoostingClassifier(10, max_depth=2, protocol="buckets", epsilon=4),
        hr.LogisticRegression(),
    ],
    ids=["sealed", "two-party", "linear"],
)


@PROTOCOLS
@pytest.mark.slow
def test_lost_zeros_are_reported_and_declared_codes_match(estimator):
    tables = halves(people(), lambda i: f"{i * 4:04}", lambda i: str(i * 4))
    sites = hr.simulate(tables, id="id")
    (warning,) = sites.check(estimator._job(sites, "y")[1]).warnings
    assert "Under half" in warning and not any(map(str.isdigit, warning))
    with pytest.warns(UserWarning, match="Under half"):
        assert estimator.fit(sites, "y").n_rows_ == 50
    study = {"label": "y", "id": "id", "ids": {"id": "code"}}
    assert estimator.fit(hr.simulate(tables, id="id", study=study)).n_rows_ == 300


@PROTOCOLS
def test_a_partner_refuses_a_blank_feed_and_a_stranger_gets_the_own_model(estimator):
    tables = halves(people())
    estimator.fit(hr.simulate(tables, id="id"), "y")
    blank = tables | {"telco": tables["telco"].assign(chol=np.nan)}
    with pytest.raises(HedgerowError, match="'chol' is mostly blank") as refusal:
        estimator.predict(hr.simulate(blank, id="id"))
    assert "chol" not in refusal.value.public
    stranger = tables | {"bank": tables["bank"][:1].assign(id="new")}
    assert list(hr.predict(estimator, hr.simulate(stranger, id="id"))["source"]) == ["own"]


def test_validation_on_a_composite_id_asks_for_the_person():
    tables = {
        site: table.assign(id=table.index // 3, month=table.index % 3)
        for site, table in halves(people()).items()
    }
    sites = hr.simulate(tables, id=["id", "month"])
    with pytest.raises(HedgerowError, match="--person"):
        boosting().fit(sites, "y", validation=0.3)
    assert boosting().fit(sites, "y", validation=0.3, person="id").n_rows_ % 3 == 0


def test_one_row_with_an_unknown_flag_is_warned_of():
    frame = pd.DataFrame({"smoker": ["yes", "no"] * 50, "y": [1, 0] * 50})
    model = hr.BoostingClassifier(2).fit(frame, "y")
    with pytest.warns(UserWarning, match="'smoker'.*does not know"):
        model.predict(pd.DataFrame({"smoker": ["nein"]}))
    with warnings.catch_warnings(action="error"):
        model.predict(pd.DataFrame({"smoker": ["N", None]}))
