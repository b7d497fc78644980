"""Which rows are joined, in training and in joint prediction."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data.read import read_table
from tests.helpers import patients
from tests.vertical.parties import divide, small, tables


def rows_joined(bank_ids, telco_ids):
    """Ids are by column. Only the right partner row gives away each label."""
    bank, telco = pd.DataFrame(bank_ids), pd.DataFrame(telco_ids)
    labels = np.random.default_rng(0).random(len(bank)) < 0.5
    by_site = {"bank": bank.assign(y=labels), "telco": telco.assign(x=labels)[::-1]}
    sites = hr.simulate(by_site, id=list(bank_ids))
    model = small(learning_rate=1).fit(sites, "y")
    assert model.evaluate(sites)["accuracy"] == 1
    return model.n_rows_


def test_integers_match_the_same_ids_as_text_and_blanks_never_match():
    numbers = pd.array([*range(200), None, None, None], "Int64")
    texts = [*(f" {number}" for number in range(200)), None, "", "NULL"]
    assert rows_joined({"id": numbers}, {"id": texts}) == 200


def test_integers_beyond_a_floats_precision():
    ids = 2**62 + np.arange(200)
    assert rows_joined({"id": ids}, {"id": ids.astype(str)}) == 200


def test_composite_keys():
    branch, account = np.divmod(np.arange(300), 20)  # (1, 11) must not be taken for (11, 1)
    theirs = {"account": np.where(branch == 0, account + 50, account), "branch": branch}
    assert rows_joined({"branch": branch, "account": account}, theirs) == 280


def test_repeated_ids_are_refused_with_a_count():
    with pytest.raises(
        hr.DataError, match=r"'telco': Ids must not .* 2 ids are repeated, in 5 rows"
    ):
        rows_joined({"id": range(6)}, {"id": [0, 0, 1, 1, 1, 2]})


def test_no_id_in_common_is_refused_with_a_count():
    with pytest.raises(hr.DataError, match=r"0 ids in common.*'bank' has 9, 'telco' has 9"):
        rows_joined({"id": range(9)}, {"id": [f"0{number}" for number in range(9)]})


@pytest.fixture(scope="module")
def model():
    return small().fit(divide(patients(), 3), "y")


@pytest.fixture
def ragged():
    by_site = tables(patients(), 3)
    by_site["telco"] = by_site["telco"].query("id >= 100")
    by_site["shop"] = by_site["shop"].query("id < 550")
    return hr.simulate(by_site, id="id")


def test_training_takes_the_ids_that_every_site_has(ragged):
    model = small().fit(ragged, "y")
    assert model.n_rows_ == 450
    assert model.model_.overview.ids == {"bank": 600, "telco": 500, "shop": 550}


def test_ids_that_some_site_lacks_are_reported(model, ragged):
    with pytest.warns(UserWarning, match="150 rows are scored from the label holder's own"):
        chances, classes = model.predict_proba(ragged), model.predict(ragged)
    expected = model.open().predict_proba(patients())
    own = model.model_.parts["bank"].own.predict(read_table(patients()))
    expected[:100], expected[550:] = own[:100], own[550:]
    np.testing.assert_allclose(chances, expected, atol=1e-3)
    assert not pd.isna(classes).any()
    metrics = model.evaluate(ragged)
    assert (metrics["rows"], metrics["unmatched_rows"]) == (450, 150)
