"""Sites that leave or never come, and jobs that are taken up again."""

import json

import pytest

import hedgerow as hr
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.network import dial
from hedgerow.runtime.roster import Roster
from tests.deployment.consortium import (
    NAMES,
    PATIENCE,
    Consortium,
    eventually,
    fit,
    hedgerow,
    patients,
    tables,
)
from tests.deployment.wiretap import mid_tree, tapped

WILLING = hr.Policy(allow_dropouts=True)


@pytest.fixture
def four(tmp_path):
    with Consortium(tmp_path, [*NAMES, "bath"]) as four:
        yield four


def lose_york(consortium, agents, meddle=None, allow_dropouts=True):
    """Train six trees, with York gone for good during the third. Returns the messages too."""
    with consortium.listen(allow_dropouts=allow_dropouts) as sites:
        take_pipes = sites.listener.pipes

        def pipes_without_delay(names, wait):
            """The wait for York is over as soon as all the others are back."""
            sites.listener.await_sites([name for name in names if name != "york"], wait)
            return take_pipes(names, 0)

        sites.listener.await_sites(sites.names, PATIENCE)
        sites.listener.pipes = pipes_without_delay
        with tapped(sites, meddle or mid_tree(2, agents["york"].stop)) as seen:
            return fit(sites, 6), seen


def test_with_everyones_consent_the_job_goes_on_without_a_site(four):
    model, _ = lose_york(four, four.start_threads(WILLING))

    assert model.trees[:2] == fit(four.in_memory(), 2).trees
    assert [tree.rows[0] for tree in model.trees] == [800, 800, 600, 600, 600, 600]
    started = [r["details"]["sites"] for r in four.records("leeds") if r["event"] == "started"]
    assert started == [four.names, ["leeds", "hull", "bath"]]


def rounds_grown(seen):
    orders = [m.fields for m in seen if m.kind == "Round" and m.site == "leeds"]
    return [order["number"] for order in orders if order["grows"]]


def test_going_on_without_a_site_repeats_no_round(four):
    _, seen = lose_york(four, four.start_threads(WILLING))
    assert rounds_grown(seen) == [0, 1, 2, 3, 4, 5, 6]


def test_but_a_site_that_comes_back_is_asked_the_same_again(consortium):
    agents = consortium.start_threads()

    def restart():
        agents["york"].stop()
        consortium.start_thread("york")

    with consortium.listen() as sites, tapped(sites, mid_tree(2, restart)) as seen:
        fit(sites, 6)
    assert rounds_grown(seen) == [0, 1, 2, 2, 3, 4, 5]


def test_one_policy_can_refuse_to_go_on(four):
    with pytest.raises(hr.PolicyError, match=r"'hull'.*without 'york'.*allow_dropouts = true"):
        lose_york(four, four.start_threads(WILLING, hull=hr.Policy()))


def test_the_coordinator_does_not_go_on_unless_told_to(four):
    with pytest.raises(hr.ConnectionLostError, match=r"'york' did not join.*has not come back"):
        lose_york(four, four.start_threads(WILLING), allow_dropouts=False)


def test_two_survivors_are_too_few(consortium):
    agents = consortium.start_threads(hr.Policy(allow_dropouts=True, min_sites=1))
    with pytest.raises(hr.ConnectionLostError, match=r"'york'.*needs 3 others"):
        lose_york(consortium, agents)


def test_a_site_lost_during_set_up_is_not_left_out(four):
    agents = four.start_threads(WILLING)
    with pytest.raises(hr.ConnectionLostError, match="'york' did not join"):
        lose_york(
            four, agents, lambda message: message.kind == "HiddenSum" and agents["york"].stop()
        )


def test_a_site_that_keeps_dropping_out_ends_the_job(consortium):
    agents = consortium.start_threads()

    def restart_york(message):
        if message.kind == "Begin" and message.site == "york":
            agents["york"].stop()
            agents["york"] = consortium.start_thread("york")

    with (
        consortium.listen() as sites,
        tapped(sites, restart_york),
        pytest.raises(hr.ConnectionLostError, match=r"'york'.*keeps happening"),
    ):
        fit(sites)


def test_a_site_that_never_joins_is_named(consortium, tmp_path):
    job = ["--label", "ill", "--out", tmp_path / "model.json"]
    outcome = hedgerow("train", *consortium.as_hub, *job, "--wait", 0.1)
    assert outcome.failed
    assert "Site 'york' did not join within 0.1 s." in outcome.err


def test_a_stranger_is_turned_away_and_the_job_is_not_disturbed(consortium):
    stranger, ours = Identity.create("york"), Roster.load(consortium.roster)
    forged = Roster.of(ours.address, ours.coordinator, [stranger.certificate])
    with consortium.listen() as sites:
        with pytest.raises(hr.SettingError, match="refuses this key"):
            dial(forged, stranger, wait=PATIENCE)
        consortium.start_threads()
        assert fit(sites) == fit(consortium.in_memory())


def test_the_command_line_keeps_a_checkpoint_and_resumes(consortium, tmp_path):
    def full_disk(model):
        raise OSError("No space left on device")

    job = ["--label", "ill", "--trees", 4, "--depth", 3, "--out"]
    out, checkpoint = tmp_path / "model.json", tmp_path / "model.json.checkpoint"
    consortium.start_thread("leeds")
    consortium.start_thread("hull")
    york = consortium.start_thread("york", keep=full_disk)
    stopped = hedgerow("train", *consortium.as_hub, *job, out)
    assert "Add --resume" in stopped.err
    assert "Site 'york': Stopped by OSError" in stopped.err
    assert checkpoint.exists() and not out.exists()

    york.stop()
    consortium.start_thread("york")
    hedgerow("train", *consortium.as_hub, *job, out, "--resume")
    hedgerow("train", *consortium.files.values(), *job, tmp_path / "memory.json")
    assert out.read_bytes() == (tmp_path / "memory.json").read_bytes()
    assert not checkpoint.exists()
    eventually(lambda: consortium.events("york")[-1] == "finished")
    assert "Round" not in consortium.records("york")[-1]["details"]["received"]


@pytest.fixture
def checkpoint(tmp_path):
    """Of a job of six trees that was interrupted after three."""

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(hr.simulate(tables()), 6, checkpoint=tmp_path / "checkpoint", progress=interrupt)
    return tmp_path / "checkpoint"


def test_an_interrupted_job_loses_no_tree(checkpoint):
    sites, done = hr.simulate(tables()), []
    model = fit(sites, 6, checkpoint=checkpoint, resume=True, progress=lambda n, _: done.append(n))
    assert done == [3, 4, 5, 6]
    assert model == fit(sites, 6)


def test_resuming_with_other_settings_is_refused(checkpoint):
    with pytest.raises(hr.SettingError, match="other settings"):
        fit(hr.simulate(tables()), 6, min_leaf=30, checkpoint=checkpoint, resume=True)


def test_resuming_with_other_sites_is_refused(checkpoint):
    others = hr.simulate(tables(["leeds", "york", "bath"]))
    with pytest.raises(hr.SettingError, match="other settings or sites"):
        fit(others, 6, checkpoint=checkpoint, resume=True)


@pytest.mark.parametrize("column", ["age", "ward", "ill"])
def test_resuming_after_one_cell_has_changed_is_refused(checkpoint, column):
    york = patients(seed=1)
    york.loc[0, column] = next(value for value in york[column] if value != york[column][0])
    with pytest.raises(hr.DataError, match="table has changed"):
        fit(hr.simulate(tables() | {"york": york}), 6, checkpoint=checkpoint, resume=True)
    assert checkpoint.exists()


def test_a_damaged_checkpoint_is_refused(checkpoint):
    checkpoint.write_bytes(checkpoint.read_bytes()[:-50])
    with pytest.raises(hr.DataError, match="damaged"):
        fit(hr.simulate(tables()), 6, checkpoint=checkpoint, resume=True)


def test_resuming_with_one_more_site_is_refused(checkpoint):
    with pytest.raises(hr.SettingError, match="other settings or sites"):
        fit(hr.simulate(tables([*NAMES, "bath"])), 6, checkpoint=checkpoint, resume=True)


def test_forgetting_to_resume_loses_nothing(checkpoint):
    sites, before, done = hr.simulate(tables()), checkpoint.read_bytes(), []
    with pytest.raises(hr.SettingError, match="--resume"):
        fit(sites, 6, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == before
    fit(sites, 2, checkpoint=checkpoint)
    fit(sites, 6, checkpoint=checkpoint, resume=True, progress=lambda n, _: done.append(n))
    assert done == [3, 4, 5, 6]
    assert not list(checkpoint.parent.iterdir())


def test_a_checkpoint_replaces_no_other_file(tmp_path):
    (table := tmp_path / "table.csv").write_text("age\n1\n")
    with pytest.raises(hr.SettingError, match="not replaced"):
        fit(hr.simulate(tables()), checkpoint=table)
    assert table.read_text() == "age\n1\n"


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_bad_feature_number_in_a_checkpoint_is_refused(checkpoint, has_checksum):
    content = json.loads(checkpoint.read_text())
    content["checkpoint"]["state"]["trees"][0]["feature"][0] = 99
    if not has_checksum:
        del content["checkpoint"]["checksum"]
    checkpoint.write_text(json.dumps(content))
    with pytest.raises(hr.DataError, match="checkpoint is damaged"):
        fit(hr.simulate(tables()), 6, checkpoint=checkpoint, resume=True)
