"""Each kind of report in a real browser, with names that are long and look like markup."""

import shutil

import pytest

import hedgerow as hr
from hedgerow.data.roles import NO_LABEL, Roles
from hedgerow.report.pages import Training
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit.result import Audit, Finding
from tests.helpers import estimator, patients

CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium"),
    pytest.mark.xdist_group("browser"),
]
SCRIPT = "<script>document.title = 'ran'</script>"
IMAGE = '"><img src=picture.png>{{ 7 * 7 }}'
LONG = "a_name_that_goes_on" * 6
OVERFLOWING = """() => [...document.body.querySelectorAll("*")].filter(element => {
    const box = element.getBoundingClientRect();
    if (element.closest(".wide table")) return false;  // it scrolls
    return box.width && (box.left < 0 || box.right > document.documentElement.clientWidth);
}).map(element => element.outerHTML.slice(0, 100))"""


def results(tables):
    timed = {"days": patients("aft", 200).y, "died": True}
    sites = hr.simulate({name: table.assign(**timed) for name, table in tables.items()})
    model = hr.LogisticRegression().fit(sites, IMAGE, drop=["days", "died"])
    return {
        SCRIPT: hr.stats(sites, by="ward"),
        LONG: model,
        "Survival": hr.kaplan_meier(sites, "days", "died", by="ward"),
        "Validation": model.validate(sites, by="smoker"),
        "Sites": hr.leave_site_out(hr.LogisticRegression(), sites, IMAGE, drop=["days", "died"]),
    }


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    names = {"age": SCRIPT, "dose": LONG, "y": IMAGE}
    sites = {
        name: patients(n=200, seed=seed).replace("north", SCRIPT).rename(columns=names)
        for seed, name in enumerate([SCRIPT, IMAGE, LONG, "back\u202ewards"])
    }

    def training(model, label, **values):
        job = training_job(model, values, Roles(label=label, validation=0.2), None)
        return Training(job, hr.simulate(sites).run(job))

    figures = {"result": 0.5, "guess": 0.5, "control": 1.0, "outcome": "fails", "from_model": False}
    words = {"inference": SCRIPT, "observer": LONG, "control_name": LONG, "sentence": IMAGE}
    finding = Finding(measure="AUC", **figures, **words)
    audit = {"verdict": "All failed.", "job": "boosting", "rows": 9, "seconds": 1, "notes": [IMAGE]}
    subjects = {
        "compare": hr.compare(
            estimator("logistic"), sites, IMAGE, variants=["private"], epsilons=[1, 4], dropouts=1
        ),
        "trees": training("boosting", IMAGE, n_estimators=3),
        "regression": training("linear", IMAGE),
        "clusters": training("kmeans", NO_LABEL, n_init=1, n_clusters=4),
        "analysis": results(sites),
        "audit": Audit(sites=list(sites), findings=[finding], **audit),
    }
    folder = tmp_path_factory.mktemp("pages")
    for name, subject in subjects.items():
        hr.write_report(subject, folder / f"{name}.html")
    return folder


@pytest.fixture(scope="module")
def tab():
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        # Without the page's own policy, which would hide a request by blocking it.
        yield browser.new_context(offline=True, bypass_csp=True).new_page()
        browser.close()


def visit(tab, file):
    """The other things that the page asks for."""
    requests = []

    def record(request):
        requests.append(request.url)

    tab.on("request", record)
    tab.goto(file.as_uri())
    tab.remove_listener("request", record)
    return [url for url in requests if url != file.as_uri()]


def overflowing(tab, width, media="screen"):
    tab.emulate_media(media=media)
    tab.set_viewport_size({"width": width, "height": 800})
    return tab.evaluate(OVERFLOWING)


@pytest.mark.parametrize(
    "name", ["compare", "trees", "regression", "clusters", "audit", "analysis"]
)
def test_a_report_stands_alone_fits_and_keeps_names_as_text(tab, pages, name):
    assert visit(tab, pages / f"{name}.html") == []
    assert tab.title().startswith("Hedgerow")
    assert tab.locator("script, img, link, [src], [href]").count() == 0
    text = tab.inner_text("body")
    assert SCRIPT in text
    assert IMAGE in text
    assert "\u202e" not in text
    assert tab.locator("svg").last.is_visible()
    for width, media in ((320, "screen"), (760, "screen"), (1200, "screen"), (680, "print")):
        assert overflowing(tab, width, media) == []


def test_those_checks_catch_a_page_that_fails_them(tab, tmp_path):
    (tmp_path / "bad.html").write_text(f"<body>{SCRIPT}{IMAGE}<span>{LONG}</span>")
    assert visit(tab, tmp_path / "bad.html") == [(tmp_path / "picture.png").as_uri()]
    assert tab.title() == "ran"
    assert overflowing(tab, 320)
