"""Sites on a real Dask cluster: a scheduler and two worker processes, which the tests share.

The oracle is the same job on the same rows in memory. The last tests kill the workers.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import hedgerow as hr
from hedgerow.disclosure.basis import Solved
from hedgerow.federation.channel import CoordinatorChannel
from hedgerow.federation.secure_sum import as_floats
from hedgerow.runtime.cluster import connection, worker
from hedgerow.runtime.cluster.connection import divide
from tests.classical.registers import STUDY, register
from tests.deployment.consortium import PATIENCE, Consortium, eventually, hedgerow, patients
from tests.engines.guard import loopback_only
from tests.stats import test_elsewhere as elsewhere

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dask")]
ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
FRUGAL = {
    "NUMBA_NUM_THREADS": "1",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
}
BOOSTING = hr.BoostingClassifier(4, max_depth=3)


def awkward_rows():
    """In order of age, so that no shard is like another. One has no `note`, one no `scan`."""
    rows, random = patients(7, 900).sort_values("age", ignore_index=True), np.random.default_rng(0)
    return rows.assign(
        note=[None] * 700 + list(random.choice(["frail", "fit"], 200)),
        scan=np.where(rows.index < 250, random.normal(size=900), np.nan),
        stay=random.gamma(2, rows.age / 10).round(1) + 0.1,
        died=random.random(900) < 0.6,
        bill=np.where(rows.index == 5, 1e9, np.random.default_rng(1).gamma(2, size=900)),
        person=random.integers(0, 300, 900),
        exposure=np.random.default_rng(2).normal(size=900).round(1),
    )


ROWS = awkward_rows()


def spread(rows, n_partitions=6):
    return dd.from_pandas(rows, npartitions=n_partitions)


def as_folder(rows, folder, n_files=6):
    folder.mkdir()
    for number, places in enumerate(np.array_split(np.arange(len(rows)), n_files)):
        rows.iloc[places].to_parquet(folder / f"part.{number}.parquet", index=False)
    return folder


class System(ExitStack):
    def start(self, folder):
        self.lapses, self.folder, self.workers = folder / "lapses.txt", folder, {}
        self.environment = os.environ | loopback_only(self.lapses) | FRUGAL
        self._run("scheduler", "--port", 0)
        for name in "ab":
            self.workers[name] = self._run("worker", "--no-nanny", "--nthreads", 1, "--name", name)
        self.client = self.enter_context(
            distributed.Client(scheduler_file=folder / "scheduler.json", timeout=PATIENCE)
        )
        self.client.wait_for_workers(2, timeout=PATIENCE)
        self.address = self.client.scheduler.address

    def kill_a_worker(self):
        self.workers.popitem()[1].kill()

    def _run(self, role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *map(str, options)]
        command += [*ON_LOOPBACK, "--scheduler-file", self.folder / "scheduler.json"]
        log = self.enter_context((self.folder / f"{role}.log").open("a"))
        process = self.enter_context(subprocess.Popen(command, env=self.environment, stderr=log))
        self.callback(process.kill)
        return process


@pytest.fixture(scope="module", autouse=True)
def system(tmp_path_factory):
    with System() as system:
        system.start(tmp_path_factory.mktemp("dask"))
        yield system
    assert not system.lapses.exists(), system.lapses.read_text()


@pytest.fixture(scope="module")
def sites(system):
    """A site on Dask beside an ordinary one, and the same two in memory."""
    small = ROWS.sample(100, random_state=0)
    return [hr.simulate({"large": large, "small": small}) for large in (spread(ROWS), ROWS)]


def fit_both(estimator, sites, *arguments, **options):
    """In memory first, or each worker would compile the kernels for itself."""
    return [clone(estimator).fit(each, *arguments, **options) for each in sites[::-1]][::-1]


def test_a_validation_by_group_and_person_is_the_same_on_shards(sites):
    model = clone(BOOSTING).fit(ROWS, "ill", drop="person")
    found, expected = (model.validate(each, by="died", person="person") for each in sites)
    assert found.groups == ["false", "true"] and found.decision_curve == expected.decision_curve
    for table in ("metrics", "calibration"):
        pd.testing.assert_frame_equal(found.to_frame(table), expected.to_frame(table))


def test_declarations_and_object_columns_reach_the_workers(tmp_path, system):
    rows = ROWS[["age", "dose", "ill"]]
    expected = clone(BOOSTING).fit(rows, "ill")
    written = rows.fillna(-999).astype({"age": object})
    found = clone(BOOSTING).fit(hr.Source(spread(written), missing=-999), "ill")
    assert found.model_.trees == expected.model_.trees
    folder = as_folder(rows.fillna(-999), tmp_path / "rows")
    sites = hr.simulate([hr.Source(folder, missing=-999)], dask=system.address)
    assert clone(BOOSTING).fit(sites, "ill").model_.trees == expected.model_.trees
    chances = found.predict_proba(spread(written))  # the model remembers the code
    np.testing.assert_array_equal(chances, expected.predict_proba(rows))


def test_workers_take_the_other_sites_words_for_flags(system):
    rows = ROWS[["age", "dose", "ill"]]
    numbered = spread(rows.assign(ill=(rows.ill == "yes") * 1))
    found, expected = (
        clone(BOOSTING).fit(hr.simulate([first, rows]), "ill") for first in (numbered, rows)
    )
    assert found.model_ == expected.model_


@pytest.mark.parametrize(
    ("estimator", "label", "options"),
    [
        (BOOSTING, "ill", {"validation": 0.2}),
        (hr.BoostingClassifier(2, subsample=0.5, class_weight="balanced"), "ward", {}),
        (hr.BoostingRegressor(2, loss="aft"), "stay", {"event": "died", "validation": 0.3}),
        (hr.ForestClassifier(3, max_depth=4), "ill", {"sample_weight": "stay"}),
        (hr.ForestRegressor(2, max_depth=3), "stay", {}),
        (hr.BoostingRegressor(2, loss="gamma"), "stay", {"offset": "exposure", "validation": 0.3}),
    ],
)
def test_trees_and_their_metrics_are_the_in_memory_ones(sites, estimator, label, options):
    on_dask, in_memory = fit_both(estimator, sites, label, **options)
    assert on_dask.model_ == in_memory.model_
    assert on_dask.cost_["rounds"] == in_memory.cost_["rounds"]
    if "event" in options:  # pairs span the shards
        assert "within_site_concordance" in on_dask.validation_metrics_


@pytest.mark.filterwarnings("ignore:Event times", "ignore:Clipped")
@pytest.mark.parametrize(
    ("estimator", "label", "options"),
    [
        (hr.LogisticRegression(), "ill", {}),
        (hr.CoxRegression(), "stay", {"event": "died"}),
        (hr.NegativeBinomialRegressor(test_terms="ward"), "stay", {"person": "person"}),
    ],
)
def test_regressions_differ_only_by_rounding(sites, estimator, label, options):
    on_dask, in_memory = fit_both(estimator, sites, label, **options)
    assert on_dask.terms_ == in_memory.terms_
    assert sum(bool(term.clip) for term in on_dask.model_.design.terms) == 1  # `bill`
    np.testing.assert_allclose(on_dask.coef_, in_memory.coef_, rtol=1e-8)
    assert on_dask.model_.head.inference == in_memory.model_.head.inference


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_a_step_that_overflows_in_one_shard_hides_them_all(monkeypatch):
    def lengthened(channel, message):
        if isinstance(message, Solved) and message.best is not None:
            message.step *= 1e14  # too long for `scan`, which only the first shard has
        broadcast(channel, message)

    broadcast, rows = CoordinatorChannel.broadcast, ROWS[["scan", "stay"]]
    monkeypatch.setattr(CoordinatorChannel, "broadcast", lengthened)
    sites = hr.simulate({"large": spread(rows)})
    with sites.observe() as view:
        hr.LinearRegression(max_iter=1).fit(sites, "stay")
    (modest,), ((flag, *sums),) = (as_floats(total) for (total,) in view.totals()[-2:])
    assert modest[0] == 0 and modest[1:].any()
    assert flag == 1 and not any(sums)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_blanks_and_propensity_weights(system):
    rows = register()
    rows.loc[:2, "age"], rows.loc[::5, "marker"] = np.nan, np.nan
    found = []
    for large in (spread(rows[200:], 3), rows[200:]):
        sites = hr.simulate({"small": rows[:200], "large": large}, study=STUDY)
        model = hr.LogisticRegression(formula="treated ~ age + ward").fit(sites)
        weighted = hr.LinearRegression(formula="amount ~ treated", propensity=model).fit(sites)
        curve = hr.kaplan_meier(sites, "days", "died", propensity=model)["1"]
        balance = hr.balance(sites, model).long_form()["difference_after"]
        imputed = hr.LinearRegression(formula="amount ~ marker", blanks="impute", imputations=3)
        found.append(([*weighted.coef_, *curve.low, *balance], imputed.fit(sites).coef_))
    assert found[0][0] == pytest.approx(found[1][0], abs=2e-4)
    assert found[0][1] == pytest.approx(found[1][1], abs=0.06)  # each shard draws for itself


@pytest.mark.filterwarnings("ignore:Clipped")
def test_k_means_and_statistics(sites):
    on_dask, in_memory = fit_both(hr.KMeans(2, n_init=1, max_iter=3), sites)
    np.testing.assert_allclose(on_dask.cluster_centers_, in_memory.cluster_centers_, rtol=1e-8)
    assert in_memory.predict(ROWS).tolist() == on_dask.predict(spread(ROWS)).tolist()
    assert hr.stats(sites[1]) == hr.stats(sites[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("names", [("ward", "ill"), ("note", "died")])
def test_cross_tabulations_and_their_noise_are_the_in_memory_ones(names):
    policy = hr.Policy(actions=("stats",), min_sites=1)
    found, expected = (
        hr.crosstab(hr.simulate([rows], policy=policy), *names) for rows in (spread(ROWS), ROWS)
    )
    assert found == expected
    assert found.noise and found.to_frame().notna().any(axis=None)


def test_an_estimator_takes_a_frame_with_empty_partitions():
    frame, rows = spread(ROWS, 9), ROWS[ROWS.age > 50]
    frame = frame[frame.age > 50]
    options = {"person": "person", "validation": 0.3}
    expected = clone(BOOSTING).fit(rows, "ill", **options)
    fitted = clone(BOOSTING).fit(frame.drop(columns="ill"), frame.ill, **options)
    assert fitted.model_ == expected.model_
    np.testing.assert_array_equal(fitted.predict_proba(frame), expected.predict_proba(rows))
    assert fitted.evaluate(frame) == expected.evaluate(rows)
    with pytest.raises(hr.SettingError, match="whole Dask frame"):
        fitted.encode(frame)
    with pytest.raises(hr.SettingError, match="column's name or a Dask series"):
        fitted.fit(frame, rows.ill.to_numpy())
    with pytest.raises(hr.DataError, match="no rows"):
        fitted.fit(frame[frame.age > 200], "ill")


def test_policy_applies_to_every_partition(system, tmp_path):
    folder = as_folder(ROWS, tmp_path / "rows")
    ROWS[:0].to_parquet(folder / "part.9.parquet", index=False)
    (tmp_path / "policy.toml").write_text(
        'min_sites = 1\nforbidden_columns = ["person"]\nrename = {ward = "wing"}\n'
        'recode.wing = {east = "west"}\nkeep.age = {min = 45}'
    )
    on_dask = hr.simulate({"a": folder}, policy=tmp_path / "policy.toml", dask=system.client)
    by_hand = ROWS[ROWS.age >= 45].replace("east", "west").rename(columns={"ward": "wing"})
    fitted, expected = fit_both(BOOSTING, [on_dask, by_hand], "ill", drop="person")
    assert fitted.model_ == expected.model_
    with pytest.raises(hr.PolicyError, match="'person' is in forbidden_columns"):
        clone(BOOSTING).fit(on_dask, "ill")

    (folder / "part.5.parquet").unlink()  # the next job sees it
    assert clone(BOOSTING).fit(on_dask, "ill", drop="person").n_rows_ == len(by_hand) - 150

    (tmp_path / "policy.toml").write_text("randomise.age = {epsilon = 1, range = [0, 100]}")
    with pytest.raises(hr.SettingError, match=r"\[randomise\] does not go with Dask"):
        hr.simulate([spread(ROWS)], policy=tmp_path / "policy.toml")


def test_a_column_whose_kind_differs_between_shards_is_refused(system, tmp_path):
    rows = ROWS.assign(seen=["2020-01-01"] * 450 + ["never"] * 450)
    both = [hr.simulate([as_folder(rows, tmp_path / "rows")], dask=system.client), rows]
    with pytest.raises(hr.DataError, match="dates in some of the table's partitions, and text"):
        clone(BOOSTING).fit(both[0], "ill")
    on_dask, in_memory = fit_both(
        clone(BOOSTING).set_params(categorical_features="seen"), both, "ill"
    )
    assert on_dask.model_ == in_memory.model_


@pytest.mark.parametrize(
    ("estimator", "label", "options", "reason"),
    [
        (hr.LinearSVC(), "ill", {}, "read the table without Dask"),
        (hr.ForestClassifier(strategy="local"), "ill", {}, "without Dask"),
        (hr.CoxRegression(stratify=True), "stay", {"event": "died"}, "stratified Cox"),
        (hr.LinearRegression(random_intercept=True), "stay", {}, "random intercept"),
    ],
)
def test_jobs_that_are_not_sums_are_refused(sites, estimator, label, options, reason):
    with pytest.raises(hr.SettingError, match=reason):
        estimator.fit(sites[0], label, **options)


def test_commands_give_the_same_files(system, tmp_path):
    folder = as_folder(ROWS, tmp_path / "rows")
    outcomes = []
    for name, dask in [("plain", []), ("dask", ["--dask", system.address])]:
        model, out = tmp_path / f"{name}.json", tmp_path / f"{name}.csv"
        ran = [
            hedgerow("train", folder, "--label", "ill", "--trees", 2, "--out", model, *dask),
            hedgerow("predict", model, folder, "--out", out, *dask),
            hedgerow("check", folder, "--label", "ill", *dask),
            hedgerow("evaluate", model, folder, "--json", *dask),
        ]
        assert not any(run.failed for run in ran), ran
        outcomes.append((model.read_text(), out.read_text(), json.loads(ran[-1].out)))
    assert outcomes[0] == outcomes[1]
    assert "must be Parquet" in hedgerow("evaluate", model, out, *dask).err
    assert "names its own cluster" in hedgerow("evaluate", model, "--federation", out, *dask).err
    assert "scheduler's address" in hedgerow("evaluate", model, folder, "--dask", "").err
    assert "Check the address" in hedgerow("evaluate", model, folder, "--dask", "127.0.0.1").err


def test_a_study_holds_on_every_shard(system):
    rows = ROWS[["age", "dose", "ward", "ill", "person"]]
    rows = rows.assign(name=[f"Name {number}" for number in range(len(rows))])
    study = {
        "label": "sick",
        "person": "person",
        "derive": {"sick": "ill = 'yes'", "dose": "abs(dose)"},
        "subsets": {"old": "age > 70", "named": "name <> 'Name 7'"},
        "columns": {"ward": {"categories": ["west", "east"]}},
    }
    both = [
        hr.simulate({"large": large, "small": rows[::9]}, study=study)
        for large in (spread(rows), rows)
    ]
    with pytest.warns(UserWarning):
        on_dask, in_memory = (
            hr.BoostingClassifier(3, subsample=0.8).fit(sites, subset="old") for sites in both
        )
    assert on_dask.model_ == in_memory.model_ and on_dask.notes_ == in_memory.notes_
    assert list(on_dask.feature_names_in_) == ["age", "dose", "ward"]
    assert both[0].vaults["large"].releases.row_sets()[0].rows == (rows.age > 70).sum()
    with pytest.raises(hr.PolicyError, match="differ from the whole table"):
        clone(BOOSTING).fit(both[0], subset="named")


def test_a_real_site_trains_and_keeps_its_workers_errors_private(system, tmp_path):
    with Consortium(tmp_path) as consortium:
        rows = patients(0).assign(dose=lambda frame: frame.dose.fillna(0))
        folder = consortium.files["leeds"] = as_folder(rows, tmp_path / "leeds")
        log = consortium.enter_context((tmp_path / "site.log").open("w"))
        consortium.start_process("leeds", "--dask", system.address, stderr=log)
        for name in ("york", "hull"):
            consortium.start_thread(name)
        with consortium.listen() as real:
            on_dask, in_memory = fit_both(BOOSTING, [real, consortium.in_memory()], "ill")
            assert on_dask.model_ == in_memory.model_

            rows[:27].assign(ill=None).to_parquet(folder / "part.9.parquet", index=False)
            with pytest.raises(hr.DataError, match="'leeds': The label column") as told:
                clone(BOOSTING).fit(real, "ill")
        eventually(lambda: "There are 27. (Found in files" in Path(log.name).read_text())
        assert str(told.value).endswith("Fill or remove them.")


def test_an_unexpected_error_on_a_worker_has_no_public_part():
    error = worker.Failure.of(KeyError("Ann Smith")).error("partition 0")
    assert "Ann Smith" in str(error) and not isinstance(error, hr.HedgerowError)


def test_description_and_the_survival_tests(tmp_path):
    (study := tmp_path / "study.toml").write_text(elsewhere.STUDY)
    on_dask, in_memory = (
        hr.simulate([rows], study=study) for rows in (spread(elsewhere.ROWS), elsewhere.ROWS)
    )
    assert elsewhere.analyses(on_dask) == elsewhere.analyses(in_memory, elsewhere.roughly)


def test_groups_have_every_file_once_and_in_order(tmp_path):
    folder = as_folder(ROWS, tmp_path / "rows", 12)
    for most in (1, 2, 5, 11, 40):
        groups = [group.parts.files for group in divide(folder, most)]
        assert [file.name for group in groups for file in group] == [
            f"part.{number}.parquet" for number in range(12)
        ]
        assert len(groups) == min(most, 12)


def test_a_worker_killed_in_mid_run_changes_nothing(system, sites, caplog):
    def redrawn(part):
        return part.assign(dose=np.random.default_rng().normal(size=len(part)))

    unsteady = hr.simulate([spread(ROWS).map_partitions(redrawn, meta=spread(ROWS))])
    hr.stats(unsteady)

    def kill_halfway(done, _total):
        if done == 2:
            system.kill_a_worker()

    on_dask = clone(BOOSTING).fit(sites[0], "ill", validation=0.2, progress=kill_halfway)
    assert "Rebuilding" in caplog.text
    assert on_dask.model_ == clone(BOOSTING).fit(sites[1], "ill", validation=0.2).model_
    with pytest.raises(hr.DataError, match="not the same when read again"):
        hr.stats(unsteady)


def test_prediction_ends_when_no_worker_is_left(monkeypatch):
    def end_the_worker(_part):
        os._exit(1)

    monkeypatch.setattr(connection, "_WORKER_WAIT_SECONDS", 1)
    fitted, frame = clone(BOOSTING).fit(ROWS, "ill"), spread(ROWS)
    with pytest.raises(connection.ClusterError, match="has no workers"):
        fitted.predict(frame.map_partitions(end_the_worker, meta=frame))
