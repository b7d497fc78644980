"""Robust errors, contrasts, the other families and a random intercept, on site processes."""

import json

import pytest

import hedgerow as hr
from tests.classical.visits import COLUMNS, visits
from tests.deployment.consortium import Consortium, hedgerow

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
LABELS = ["amount", "case", "count", "cost", "days"]


def test_real_sites_give_the_simulated_figures(tmp_path):
    study, policy = tmp_path / "study.toml", tmp_path / "policy.toml"
    study.write_text(f'label = {json.dumps(LABELS)}\nperson = "person"\nevent = "event"')
    policy.write_text("allow_site_folds = true")
    asked = {"contrasts": "wardnorth - wardwest", "test_terms": "ward"}
    fits = {
        "amount": hr.LinearRegression(random_intercept=True, errors="model", **asked),
        "case": hr.LogisticRegression(random_intercept=True, errors="model", **asked),
        "count": hr.NegativeBinomialRegressor(**asked),
        "cost": hr.GammaRegressor(**asked),
        "Surv(days, event)": hr.CoxRegression(**asked),
    }
    with Consortium(tmp_path) as real:
        for name, (_, rows) in zip(real.names, visits(n_sites=3).groupby("site"), strict=True):
            rows[[*COLUMNS, *LABELS, "event", "person"]].to_csv(real.files[name], index=False)
            real.start_process(name, "--study", study, "--policy", policy)
        simulated = hr.simulate(real.files, study=study, policy=policy)
        with real.listen() as sites:
            for label, model in fits.items():
                model.set_params(formula=f"{label} ~ {' + '.join(COLUMNS)}")
                found, expected = (model.fit(each).summary() for each in (sites, simulated))
                assert (found.estimates, found.aic) == (expected.estimates, expected.aic)
                error = expected.contrasts[0].standard_error  # under other secrets
                assert found.contrasts[0].standard_error == pytest.approx(error, rel=0.02)
        options = ["--model=linear", "--label=case", "--random-intercept", "--errors=model"]
        done = hedgerow("train", *real.as_hub, *options, "--out", tmp_path / "mixed.json")
        assert not done.failed, done.err
        assert "Site variance" in hedgerow("summary", tmp_path / "mixed.json").out
