from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.crypto import ot
from hedgerow.crypto.keystream import Keystream
from hedgerow.protocols.scoring import label_led as scoring
from hedgerow.protocols.vertical.label_led.training import Checkpoint
from tests.helpers import outputs, patients
from tests.label_led.eavesdropping import observed
from tests.vertical.parties import divide, small

STORED = Path(__file__).parent / "stored"


def trained(loss="logistic", n_sites=2):
    model = small(loss, 4, max_depth=4, protocol="buckets", epsilon=30)
    return model.fit(divide(patients(loss, n=500), n_sites), "y")


@pytest.mark.parametrize(
    ("loss", "n_sites"), [("logistic", 2), ("softmax", 3), ("squared_error", 4), ("poisson", 2)]
)
@pytest.mark.slow
def test_joint_scores_are_the_opened_models_rounded(loss, n_sites):
    model, rows = trained(loss, n_sites), patients(loss, n=45, seed=1)
    rows.loc[::5, "ward"], rows.loc[::4, "dose"] = "unheard of", np.nan
    with patch.object(scoring, "_BATCH_CELLS", 4000):
        joint = outputs(model, divide(rows, n_sites))
    expected = outputs(model.open(), rows)
    assert joint == pytest.approx(expected, abs=1e-3, rel=1e-3)
    assert joint != pytest.approx(expected, abs=1e-5)
    assert (outputs(model, divide(rows, n_sites)) == joint).all()


def all_factors_zero():
    factors = scoring._Terms.partner_factors
    return patch.object(scoring._Terms, "partner_factors", lambda *rows: factors(*rows) & False)


def test_neither_sides_factors_show_in_a_transfer():
    model, sites = trained(), divide(patients(n=200, seed=1))

    def shares_of_ones():
        with observed(sites) as heard, all_factors_zero():
            model.predict(sites)
        extension, corrections = (
            heard.of("bank", "Extension")[0],
            heard.of("telco", "Corrections")[0],
        )
        return [
            np.unpackbits(sent.view(np.uint8)).mean()
            for sent in (extension.matrix, corrections.words)
        ]

    assert shares_of_ones() == pytest.approx([0.5, 0.5], abs=0.01)
    with patch.object(ot, "_stream", lambda *_: Keystream(bytes(16))):
        assert shares_of_ones()[0] == 0
    with patch.object(ot, "_hashed", lambda keys, *_: 0 * keys[:, 0]):
        assert shares_of_ones()[1] < 0.4


def test_a_partners_factors_reach_another_only_under_masks():
    model, sites = trained(n_sites=3), divide(patients(n=200, seed=1), 3)

    def share_of_ones():
        with observed(sites) as heard, all_factors_zero():
            model.predict(sites)
        (masked,) = heard.of("telco", "Masked") + heard.of("shop", "Masked")
        assert not heard.of("bank", "Masked")
        return np.unpackbits(masked.factors).mean()

    assert share_of_ones() == pytest.approx(0.5, abs=0.05)
    with patch.object(scoring, "_masks", lambda _, shape: np.zeros(shape, bool)):
        assert share_of_ones() == 0


def test_each_part_holds_only_its_own_secrets(tmp_path):
    model = trained()
    model.save(tmp_path / "model")
    for word, holder in [
        ("north", "telco"),
        ("dose", "telco"),
        ("marker", "bank"),
        ("yes", "bank"),
    ]:
        assert [p.stem for p in tmp_path.glob("*/*.json") if word in p.read_text()] == [holder]
    leaves = {site: np.concatenate(p.leaf_shares) for site, p in model.model_.parts.items()}
    assert leaves["bank"].any() and not leaves["telco"].any()
    assert hr.load(tmp_path / "model").get_params()["epsilon"] == 30


@pytest.mark.parametrize("protocol", ["secureboost", "buckets"])
def test_a_stored_model_scores_as_it_did(protocol):
    model, rows = hr.load(STORED / f"{protocol}_v1"), pd.read_csv(STORED / "rows.csv")
    expected, rows = rows[protocol].to_numpy(), rows[["age", "ward", "marker", "dose", "y"]]
    assert model.protocol == protocol
    assert model.predict_proba(divide(rows))[:, 1] == pytest.approx(expected, abs=2e-4)
    assert model.open().predict_proba(rows)[:, 1] == pytest.approx(expected, abs=1e-6)


def test_a_stored_checkpoint_opens():
    kept = Checkpoint.load(STORED / "checkpoint_v1.json")
    assert len(kept.trees) == len(kept.splits) == 2 and len(kept.totals) == 8 * 200
