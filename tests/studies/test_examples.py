import runpy
from pathlib import Path

import pytest

import hedgerow as hr

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert Path(f"{name}.html").stat().st_size > 10_000
        return names

    return run


def test_hospitals(run):
    study = run("hospitals")["study"]
    assert study.chosen.equals_pooled
    assert study.mean_gain.low > 0
    assert not any(variant.problem for variant in study.variants)
    assert hr.load("readmission.json").n_rows_ > study.training_rows


def test_lender(run):
    names = run("lender")
    assert names["study"].answer == ["Joining helps lender."]
    defaulted = names["new"]["lender"]["defaulted"]
    assert names["chances"][defaulted].mean() > names["chances"][~defaulted].mean() + 0.1


def test_phones(run):
    study = run("phones")["study"]
    whole, reduced = study.variants
    assert (len(study.sites), len(reduced.left)) == (36, 12)
    assert reduced.score.value > whole.score.value - 0.02
    assert study.answer[0] == "Joining helps the sites on average."
