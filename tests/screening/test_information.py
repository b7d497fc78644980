import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.federation.messages import encode
from hedgerow.mpc.engine import Opening
from hedgerow.mpc.information import shared_information_values
from tests.mpc.pair import run_pair, shared
from tests.screening.lenders import common, customers, own, revealed, sites, tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FRAME = customers(1000)


def textbook(counts):
    """From a (bins, 2) table."""
    counts = np.asarray(counts, float)
    shares, logs = counts / counts.sum(axis=0), np.log(np.maximum(counts, 0.5) / counts.sum(axis=0))
    return (shares[:, 1] - shares[:, 0]) @ (logs[:, 1] - logs[:, 0])


def values(screening):
    return {(c.site, c.column): c.information_value for c in screening.columns}


@pytest.fixture(
    scope="module", params=["sealed", pytest.param("two-party", marks=pytest.mark.slow)]
)
def screened(request):
    federation = sites(FRAME, policy=hr.Policy())
    with federation.observe("bank") as bank, federation.observe("telco") as telco:
        found = hr.screen(federation, "bad", lift=False, protocol=request.param)
    return found, bank, telco, FRAME.bad.to_numpy()[own(bank, "rows")[0]]


def test_values_equal_the_pooled_ones_on_the_same_bins(screened):
    found, bank, telco, labels = screened
    for site, view in [("bank", bank), ("telco", telco)]:
        for column, bins in own(view, "bins")[0].items():
            counts = pd.crosstab(bins, labels)
            assert counts.sum(axis=1).min() >= 20
            assert values(found)[site, column] == pytest.approx(textbook(counts), abs=2e-4)
    joined = common(FRAME)
    deciles = pd.crosstab(pd.qcut(joined.calls, 10), joined.bad)
    assert values(found)["telco", "calls"] == pytest.approx(textbook(deciles), abs=0.01)
    assert found.to_frame().column[0] == "calls" and (found.common, found.rows) == (800, 800)


def test_only_the_values_are_opened_and_only_to_the_label_holder(screened):
    _, bank, telco, _ = screened
    assert revealed(bank).keys() - {"too few ids"} == {"information values"}
    assert not revealed(telco).keys() - {"too few ids"}


def best_correlation(arrays, secret):
    """Of any bit of any array that has a number for each row."""
    rows = [a.reshape(-1, len(secret)) for a in arrays if a.shape[-1:] == secret.shape]
    bits = np.vstack([a.astype(np.uint64) >> np.uint64(k) & 1 for a in rows for k in range(64)])
    bits = bits[bits.std(axis=1) > 0].astype(float)
    return np.abs(np.corrcoef(bits, secret)[-1, :-1]).max()


def received_arrays(view):
    heard = [e.content for e in view if e.step == "received" and isinstance(e.content, Opening)]
    return [array for opening in heard for array in opening.arrays if array.size]


def test_messages_show_neither_labels_nor_bins(screened):
    _, bank, telco, labels = screened
    is_high = own(telco, "bins")[0]["calls"] >= 5
    assert best_correlation(received_arrays(telco), labels) < 0.2
    assert best_correlation(received_arrays(bank), is_high) < 0.2


@pytest.mark.slow
def test_control_without_its_pads_the_query_shows_the_labels(monkeypatch):
    from hedgerow.mpc import histogram

    class Unpadded(histogram.Query):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.pads[:] = 0

    monkeypatch.setattr(histogram, "Query", Unpadded)
    federation = sites(FRAME)
    with federation.observe("bank") as bank, federation.observe("telco") as telco:
        hr.screen(federation, "bad", lift=False)
    labels = FRAME.bad.to_numpy()[own(bank, "rows")[0]]
    assert best_correlation(received_arrays(telco), labels) > 0.99


@pytest.mark.slow
def test_values_on_shares_hold_at_the_extremes():
    rng = np.random.default_rng(0)
    counts = np.zeros((2, 4, 32), np.int64)
    for kind, total in enumerate([9_999_000, 1000]):
        chances = [rng.dirichlet(np.full(32, spread)) for spread in (0.05, 1, 100)]
        counts[kind, :3] = [rng.multinomial(total, p) for p in chances]
        counts[kind, 3, kind] = total  # a column that settles the label
    shares, totals = shared(counts, rng), [9_999_000, 1000]
    found = run_pair(lambda e: shared_information_values(e, shares[e.number], totals))
    assert found[0] == pytest.approx([textbook(counts[:, k].T) for k in range(4)], abs=5e-4)
    assert not found[1].any()


@pytest.mark.slow
def test_one_changed_label_does_not_give_that_persons_weight_of_evidence(tmp_path):
    """The bank has no rules, as if its owner agreed to anything."""
    extremes = common(FRAME)[lambda rows: rows.bad == 0].calls.agg(["idxmin", "idxmax"])

    def calls(changed, policy, **options):
        frame = FRAME.assign(bad=FRAME.bad | (FRAME.index == changed))
        federation = sites(frame, policy={"telco": policy}, folder=tmp_path)
        return values(hr.screen(federation, "bad", lift=False, **options))["telco", "calls"]

    before = calls(None, hr.Policy())
    assert calls(None, hr.Policy(), drop=["age", "spend"]) == before
    with pytest.raises(hr.PolicyError, match="other labels"):
        calls(extremes["idxmin"], hr.Policy())
    low, high = (calls(row, hr.Policy(min_rows_per_parameter=0)) for row in extremes)
    assert low < before < high, "the control tells who has few calls, and who has many"


def test_codes_are_read_as_categories_by_site():
    frame = FRAME.assign(plan=(FRAME.id // 5 % 15 * 2 + FRAME.bad))  # odd codes are all bad
    found = hr.screen(sites(frame), "bad", lift=False, bins=2, categorical="telco.plan")
    assert values(found)["telco", "plan"] > 1


def test_a_partner_shows_only_the_names_that_its_study_lists():
    study = {
        "bank": hr.Study(id="id", label="bad"),
        "telco": hr.Study(id="id", shown={"calls": "usage"}),
    }
    federation = sites(FRAME, study=study)
    with federation.observe() as view, federation.observe("bank") as bank:
        found = hr.screen(federation, lift=False, drop="telco.column_4")
    assert [name for site, name in values(found) if site == "telco"] == ["usage", "column_3"]
    heard = b"".join(encode(e.content) for e in [*view, *bank] if e.step == "received")
    assert b"usage" in heard and b"calls" not in heard and b"spend" not in heard
    assert [vault.releases.jobs()["vertical jobs"] for vault in federation.vaults.values()] == [
        1,
        1,
    ]
    for shown in (["calls", "Calls"], {"calls": "column_2"}, 3):
        with pytest.raises(hr.SettingError, match="shown"):
            hr.Study(shown=shown)


def test_a_column_is_chosen_by_site():
    both = tables(FRAME)
    both["telco"] = both["telco"].assign(age=both["telco"].calls * 2)
    federation = hr.simulate(both, id="id")
    model = hr.BoostingClassifier(1, max_depth=1, max_bins=4, monotonic_cst={"bank.age": 1})
    parts = model.fit(federation, "bad", drop=["telco.age", "TELCO.plan"]).model_.parts
    names = {site: [feature.name for feature in part.features] for site, part in parts.items()}
    assert names == {"bank": ["income", "age"], "telco": ["calls", "spend"]}
    assert parts["bank"].own.settings.monotonic_cst == {"age": 1}
    with pytest.raises(hr.DataError, match=r"No site has a column 'bank\.calls'"):
        model.fit(federation, "bad", drop="bank.calls")


def test_bad_requests_are_refused():
    rare = FRAME.assign(bad=FRAME.id.between(1, 19).astype(int))
    with pytest.raises(hr.PolicyError, match="at least 20 rows"):
        hr.screen(sites(rare, policy=hr.Policy()), "bad", drop=["calls", "spend", "plan"])
    with pytest.raises(hr.DataError, match="two classes"):
        hr.screen(sites(FRAME.assign(bad=FRAME.id % 3)), "bad")
    with pytest.raises(hr.PolicyError, match="quota"):
        hr.screen(sites(FRAME, policy={"telco": hr.Policy(max_vertical_jobs=0)}), "bad")
    for options in ({"bins": 32}, {"max_depth": 99}, {"lift": False, "n_estimators": 3}):
        with pytest.raises(hr.SettingError):
            hr.screen(sites(FRAME), "bad", **options)
