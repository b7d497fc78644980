import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hedgerow.data.read import read_table
from hedgerow.data.roles import Roles, flags
from hedgerow.errors import DataError
from tests.helpers import patients

ROLES = Roles(label="y")


def hashes_of(frame, roles=ROLES):
    return roles.row_hashes(read_table(frame))


def test_features_are_the_columns_with_no_other_part():
    roles = Roles(label="Y", weight="w", person="id", validation="late", drop=("note",))
    assert roles.features(["a", "y", "w", "ID", "late", "note", "b"]) == ["a", "b"]


def test_a_rows_hash_ignores_its_place_its_label_and_the_order_of_columns():
    frame = patients()
    assert_array_equal(hashes_of(frame.iloc[::-1, ::-1].assign(y=0)), hashes_of(frame)[::-1])
    assert len(set(hashes_of(frame))) == len(frame)


def test_swapped_values_and_blanks_hash_differently_but_zeros_alike():
    hashes = hashes_of({"a": [1, 2, np.nan, 0.0, -0.0], "b": [2, 1, 1, 1, 1]})
    assert len(set(hashes)) == 4
    assert hashes[3] == hashes[4]


@pytest.mark.parametrize("values", [[True, False], [1, 0], [1.0, 0.0], ["Yes", "no"]])
def test_flags_in_any_usual_spelling(values):
    assert flags(read_table({"dead": values}), "dead", "event").tolist() == [True, False]


@pytest.mark.parametrize("values", [[1, 2], ["yes", "perhaps"], [1, None]])
def test_other_flags_are_refused(values):
    with pytest.raises(DataError, match="event column 'dead'"):
        flags(read_table({"dead": values}), "dead", "event")


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf, "heavy"])
def test_bad_weights_are_refused(weight):
    with pytest.raises(DataError, match="weight column 'w'"):
        Roles(label="y", weight="w").weights(read_table({"w": [weight]}))
