import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.protocols.vertical.alignment import Common, Tokens
from hedgerow.protocols.vertical.label_led.matching import Tags
from tests.screening.lenders import customers, own, revealed, sites

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROTOCOLS = ["sealed", pytest.param("two-party", marks=pytest.mark.slow)]
THEIRS = range(100, 300)


def counted(ids, protocol="sealed", theirs=THEIRS, **options):
    lists = {"bank": pd.DataFrame({"id": list(ids)}), "telco": pd.DataFrame({"id": list(theirs)})}
    return hr.overlap(hr.simulate(lists, id="id", **options), protocol=protocol)


def test_distinct_ids_are_counted_over_all_sites():
    lists = {"a": ["1", "2", "2.0", "3", None, "4"], "b": ["2", "3", "3", None], "c": list("0234")}
    found = hr.overlap(hr.simulate({n: {"id": ids} for n, ids in lists.items()}, id="id"))
    assert (found.common, found.ids) == (2, {"a": 4, "b": 2, "c": 4})
    with pytest.warns(UserWarning, match="write ids alike"):
        assert counted(range(50)).common == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_site_learns_which_ids_are_common(protocol):
    federation = sites(customers(200))
    with federation.observe("bank") as bank, federation.observe("telco") as telco:
        assert hr.overlap(federation, protocol=protocol).common == 160
    for view in (bank, telco):
        received = [event.content for event in view if event.step == "received"]
        assert not any(isinstance(message, Common | Tags | Tokens) for message in received)
        assert not own(view, "rows")
        assert {what: np.ravel(v).tolist() for what, v in revealed(view).items()} in (
            {},
            {"common ids": [160]},
        )


def test_control_matching_shows_the_common_ids():
    federation = sites(customers(200))
    with federation.observe("bank") as bank:
        hr.screen(federation, "bad", lift=False, drop=["calls", "spend", "plan"])
    assert sorted(own(bank, "rows")[0]) == [row for row in range(200) if row % 5]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_few_common_ids_are_refused_like_none_and_count_against_the_quota(protocol, tmp_path):
    rules, refusals = {"policy": hr.Policy(max_vertical_jobs=2), "folder": tmp_path}, set()
    for last in (100, 119):
        with pytest.raises(hr.PolicyError, match="at least 20 ids") as refusal:
            counted(range(50, last), protocol, **rules)
        refusals.add(str(refusal.value).split(": ")[-1])
    assert len(refusals) == 1
    with pytest.raises(hr.PolicyError, match="quota"):
        counted(range(50, 200), protocol, **rules)
    with pytest.raises(hr.PolicyError, match="at least 20 ids"):
        counted([150], protocol, policy=hr.Policy())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_one_more_id_does_not_change_the_answer(protocol, tmp_path):
    """Only the partner has rules. Without them, the difference is a test of membership."""

    def answers(**rules):
        lists = [range(150), [*range(150), 250], [*range(150), 999]]
        return [counted(ids, protocol, **rules).common for ids in lists]

    rules = {"policy": {"telco": hr.Policy()}, "folder": tmp_path}
    assert answers(**rules) == [50, 50, 50]
    if protocol == "sealed":
        assert answers() == [50, 51, 50]
        assert [counted(range(n), **rules).common for n in (131, 169, 130, 170)] == [50, 50, 30, 70]
        with pytest.warns(UserWarning, match="earlier answer"):
            assert counted(range(171), **rules).common == 70


def test_an_earlier_answer_is_marked_and_exceeds_no_list(tmp_path):
    rules = {"policy": hr.Policy(), "folder": tmp_path}
    assert counted(range(100, 150), **rules).notes == []
    again = counted(range(100, 140), **rules)
    assert again.common == 40 and "earlier answer" in again.notes[0]


def test_a_partner_with_no_models_gives_the_count_and_not_the_ids():
    federation = sites(customers(200), policy={"telco": hr.Policy(models=())})
    assert hr.overlap(federation).common == 160
    with pytest.raises(hr.PolicyError, match="which ids are common"):
        hr.screen(federation, "bad", lift=False)


def test_what_does_not_apply_is_refused():
    frame = customers(50)
    with pytest.raises(hr.SettingError, match="matched by an id"):
        hr.overlap(hr.simulate([frame, frame]))
    with pytest.raises(hr.SettingError, match="between two sites"):
        hr.overlap(hr.simulate([frame] * 3, id="id"), protocol="two-party")
    with pytest.raises(hr.SettingError, match="sealed or two-party"):
        hr.overlap(sites(frame), protocol="buckets")
    with pytest.raises(hr.PolicyError, match="differential privacy"):
        hr.overlap(sites(frame, study=hr.Study(id="id", private=True)))
