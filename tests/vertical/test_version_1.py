"""Forests and checkpoints from before rows were drawn in secret, with a category of twelve rows."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import hedgerow as hr

pytestmark = pytest.mark.filterwarnings("ignore:Site .* has merged", "ignore:Rows are held back")
STORED = Path(__file__).parent / "stored"
ROWS = pd.read_csv(STORED / "three_sites_v1_rows.csv")
TABLES = {"bank": ROWS[["id", "age", "y"]], "telco": ROWS[["id", "ward"]]}


def test_a_site_can_be_revoked_and_the_new_forest_rests_on_the_floor():
    sites = hr.simulate(TABLES, id="id", policy=hr.Policy())
    forest = hr.revoke_site(hr.load(STORED / "three_sites_v1"), "shop", sites).open()
    assert [feature.name for feature in forest.model_.features] == ["age", "ward"]
    assert min(min(tree.rows) for tree in forest.model_.trees) >= 20
    assert forest.evaluate(ROWS)["auc"] > 0.75


@pytest.mark.parametrize("protocol", ["sealed", "secureboost"])
def test_a_checkpoint_with_a_validation_share_starts_again(protocol, tmp_path, caplog):
    folder = shutil.copytree(STORED / "validated_checkpoints_v1" / protocol, tmp_path / "run")
    model, reached = hr.BoostingClassifier(3, max_depth=2, max_bins=8, protocol=protocol), []
    model.set_params(validation_fraction=0.3).fit(
        hr.simulate(TABLES, id="id", folder=folder),
        "y",
        checkpoint=folder / "checkpoint.json",
        resume=True,
        progress=lambda done, _: reached.append(done),
    )
    assert "The job starts again" in caplog.text
    assert reached[0] == 0 and len(model.validation_losses_) == 3
