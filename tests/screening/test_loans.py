"""Several rows for an id at the label holder."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import hedgerow as hr
from hedgerow.protocols.vertical import splitting
from hedgerow.protocols.vertical.alignment import RowsPerId
from tests.screening.lenders import common, loans, own, sites, tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOANS = loans()
JOINED = common(LOANS)
PROTOCOLS = ["sealed", pytest.param("two-party", marks=pytest.mark.slow)]
CONSENT = hr.Policy(allow_repeated_ids=True, allow_few_columns=True, actions=("train", "predict"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_training_and_prediction_are_those_of_the_joined_table(protocol):
    federation, model = sites(LOANS), hr.LogisticRegression(protocol=protocol)
    with federation.observe() as view:
        model.fit(federation, "bad", person="id", drop=["spend", "plan"])
    columns = JOINED[["income", "age", "calls"]]
    pooled = LogisticRegression(C=np.inf, tol=1e-9).fit(columns, JOINED.bad)
    assert model.n_rows_ == len(JOINED) and not view.messages(RowsPerId)
    found = model.predict_proba(federation)[JOINED.index]
    assert found == pytest.approx(pooled.predict_proba(columns), abs=5e-3)
    for site, part in model.model_.parts.items():  # which would be too small
        assert part.head.inference is None and "cannot cluster" in str(model.summary(site=site))


def test_a_person_with_one_row_each_keeps_the_standard_errors():
    model = hr.LinearRegression().fit(sites(LOANS.drop_duplicates("id")), "age", person="id")
    assert model.model_.parts["telco"].head.inference


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_repeats_need_the_person_and_the_partners_consent(protocol):
    model = hr.BoostingClassifier(1, protocol=protocol, max_depth=1)
    with pytest.raises(hr.DataError, match="as the person"):
        model.fit(sites(LOANS), "bad")
    federation = sites(LOANS, policy={"bank": CONSENT})
    with federation.observe("telco") as view, pytest.raises(hr.PolicyError, match="allow_repeated"):
        model.fit(federation, "bad", person="id")
    assert not view.messages(RowsPerId) and not own(view, "rows")
    findings = federation.check(model._job(federation, "bad", person="id")[1])
    assert "allow_repeated_ids" in str([findings.disagreements, findings.refusals])
    twice = {"bank": tables(LOANS)["bank"], "telco": LOANS[["id", "calls"]]}
    with pytest.raises(hr.DataError, match=r"telco.*must not repeat"):
        model.fit(hr.simulate(twice, id="id"), "bad", person="id")
    with pytest.raises(hr.SettingError, match="one row for each id"):
        hr.BoostingClassifier(protocol="secureboost").fit(federation, "bad", person="id")


@pytest.mark.slow
def test_each_loan_that_is_scored_counts_against_its_customers_quota():
    federation = sites(LOANS, policy=CONSENT)
    model = hr.LogisticRegression().fit(federation, "bad", person="id")
    model.predict(federation)
    assert federation.vaults["telco"].releases.scores() == dict(
        JOINED.id.value_counts().value_counts()
    )
    with pytest.raises(hr.PolicyError, match="too often"):
        model.predict(federation)


@pytest.mark.slow
def test_a_customers_loans_stay_on_one_side_however_the_id_is_spelt():
    rng = np.random.default_rng(0)
    by_site = tables(LOANS.assign(recent=rng.random(len(LOANS)) < 0.2), ("income", "bad", "recent"))
    bank = by_site["bank"]
    by_site["bank"] = bank.assign(id=[f"{i}{rng.choice(['', '.0'])}" for i in bank.id])
    federation = hr.simulate(by_site, id="id")
    with federation.observe("telco") as view:
        model = hr.LogisticRegression().fit(federation, "bad", person="id", test="recent")
        hr.cross_validate(hr.LogisticRegression(), federation, "bad", person="id", cv=2)
    rows = [set(each) for each in own(view, "rows")]
    assert len(rows) == 6 and not any(a & b for a, b in zip(rows[::2], rows[1::2], strict=True))
    assert model.test_metrics_["rows"] == common(bank).recent.sum()
    model.fit(federation, "bad", person="id", validation="recent")
    assert (
        model.validation_metrics_["rows"]
        == common(bank).groupby("id").recent.transform("any").sum()
    )


def with_a_small_group():
    """Six customers have ten loans each, nearly all bad. Both sites have a flag for them."""
    group = LOANS[LOANS.id.isin([1, 2, 3, 4, 6, 7])].drop_duplicates("id")
    group = group.loc[group.index.repeat(10)].assign(bad=[0, 0, *[1] * 58])
    frame = pd.concat([LOANS[~LOANS.id.isin(group.id)], group], ignore_index=True)
    is_member = frame.id.isin(group.id)
    return frame.assign(
        plan=np.where(is_member, "rare", frame.plan), age=is_member * 1.0
    ), is_member


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        hr.TreeClassifier(max_depth=2, max_bins=8),
        hr.TreeClassifier(max_depth=2, max_bins=8, protocol="two-party"),
        hr.LogisticRegression(),
    ],
)
@pytest.mark.parametrize("column", ["plan", "age"])
def test_the_floor_counts_customers(model, column, monkeypatch):
    frame, is_member = with_a_small_group()
    drop = [name for name in ("income", "age", "calls", "spend", "plan") if name != column]
    frame, drop = frame.assign(spend=frame.id % 2), [name for name in drop if name != "spend"]

    def fitted_rate():
        model.fit(sites(frame, policy=CONSENT), "bad", person="id", drop=drop)
        return model.open().predict_proba(frame[is_member])[:, 1].mean()

    assert fitted_rate() < 0.8
    monkeypatch.setattr(splitting, "run_lengths", lambda keys: np.ones(len(keys), np.intp))
    assert fitted_rate() > 0.9, "the control, which counts loans, gives the group's labels"


@pytest.mark.slow
@pytest.mark.parametrize("n_fewer", [1, 30])
def test_a_partner_notices_one_customer_or_one_loan_fewer(n_fewer, tmp_path):
    frame = pd.concat([LOANS[LOANS.id != 1], *[LOANS[LOANS.id == 1].head(1)] * 30])
    rules = {"policy": {"telco": CONSENT}, "folder": tmp_path}

    def screened(bank):
        federation = hr.simulate(tables(frame) | {"bank": tables(bank)["bank"]}, id="id", **rules)
        return hr.screen(federation, "bad", person="id", lift=False)

    found = screened(frame)
    assert (found.common, found.rows) == (400, len(common(frame)))
    with pytest.raises(hr.PolicyError, match="nearly, but not quite"):
        screened(frame.head(-n_fewer))
