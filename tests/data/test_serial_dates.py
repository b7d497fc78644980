"""A spreadsheet may save 2024-01-31 as 45322. No mix of the two passes in silence."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data.deriving import read_for_prediction
from hedgerow.data.read import read_table
from hedgerow.data.schema import Schema

DAYS = np.arange(19_000, 20_000, 5)
DATES = pd.DataFrame({"seen": pd.to_datetime(DAYS, unit="D"), "y": DAYS > 19_500})
SERIALS = DATES.assign(seen=DAYS + 25_569)
RANGE = {"seen": {"range": [date(1920, 1, 1), date(2026, 1, 1)]}}


def test_a_site_with_serials_beside_one_with_dates_is_named():
    with pytest.raises(hr.DataError, match="numbers at site 'b' but dates"):
        hr.BoostingClassifier(1).fit(hr.simulate({"a": DATES, "b": SERIALS}), "y")


@pytest.mark.parametrize(("old", "new"), [(DATES, SERIALS), (SERIALS, DATES)])
def test_a_model_refuses_the_form_that_it_was_not_trained_on(old, new, tmp_path):
    model = hr.BoostingClassifier(1).fit(old, "y")
    new[:1].to_csv(tmp_path / "one.csv")
    for rows in (new, tmp_path / "one.csv"):
        with pytest.raises(hr.DataError, match="but the model was trained on"):
            model.predict(rows)


@pytest.mark.parametrize(
    ("table", "columns", "cause"),
    [(SERIALS, RANGE, "serial numbers"), (DATES, {"seen": {"range": [0, 1e5]}}, "holds dates")],
)
def test_a_study_refuses_the_form_that_it_does_not_declare(table, columns, cause):
    sites = hr.simulate([table], study={"label": "y", "columns": columns})
    with pytest.raises(hr.DataError, match=cause):
        hr.BoostingClassifier(1).fit(sites, "y")


@pytest.mark.parametrize("columns", [{}, RANGE, {"seen": RANGE["seen"] | {"day_first": True}}])
def test_a_study_does_not_compare_serials_with_a_date(columns):
    study = hr.Study(columns=columns, derive={"late": "seen > '2023-01-01'"})
    assert read_for_prediction(study, DATES, ())["late"].values.sum() == (DAYS > 19_358).sum()
    with pytest.raises(hr.DataError, match="serial numbers"):
        read_for_prediction(study, SERIALS, ())["late"]


def test_a_private_job_reads_serials_that_only_the_schemas_range_can_mean():
    cells = ["2024-01-31", 45_322, "45322.5", 23_406, 19_753, 20_240_131, None]
    column = read_table({"seen": cells}, as_text=["seen"], marks={})["seen"]
    days = Schema.of({"columns": RANGE})["seen"].fit(column).values
    np.testing.assert_array_equal(days, [19_753, 19_753, 19_753.5, *[np.nan] * 4])
