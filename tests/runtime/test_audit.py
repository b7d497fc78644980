import json
import subprocess
import sys
from dataclasses import replace

import pytest

from hedgerow.errors import DataError
from hedgerow.runtime.audit import AuditLog, compare, verify
from hedgerow.runtime.identity import Certificate, Identity, generate
from hedgerow.runtime.roster import Roster

HUB, LEEDS, YORK = PARTIES = [Identity.create(name) for name in ("hub", "leeds", "york")]
ROSTER = Roster.of("localhost:1", HUB.certificate, [LEEDS.certificate, YORK.certificate])
UP = {"MaskedSum": {"messages": 7, "bytes": 7000}}
DOWN = {"Splits": {"messages": 6, "bytes": 90}}


@pytest.fixture
def path(tmp_path):
    """A log of four lines."""
    for number in range(4):
        AuditLog(tmp_path / "log", LEEDS).append("refused", f"job{number}", reason="Nö\nway")
    return tmp_path / "log"


def job_ids(path, roster=ROSTER):
    return [entry.job_id for entry in verify(path, roster)]


def test_a_log_is_json_lines_and_can_be_continued(path):
    AuditLog(path, LEEDS).append("started", "long", job={"columns": ["x" * 50] * 2000})
    AuditLog(path, LEEDS).append("failed", "long")
    assert job_ids(path) == ["job0", "job1", "job2", "job3", "long", "long"]
    assert verify(path, ROSTER)[0].details == {"reason": "Nö\nway"}
    assert [json.loads(line)["version"] for line in path.read_bytes().splitlines()] == [1] * 6


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda a, b, c, d: [a, b.replace(b"way", b"day"), c, d], "line 2: it was changed"),
        (lambda a, b, c, d: [a, b, c, d.replace(b"way", b"day")], "line 4: it was changed"),
        (lambda a, b, c, d: [b, c, d], "line 1: it does not follow"),
        (lambda a, b, c, d: [a, b, d], "line 3: it does not follow"),
        (lambda a, b, c, d: [a, c, b, d], "line 2: it does not follow"),
        (lambda a, b, c, d: [a, b, b, c], "line 3: it does not follow"),
        (lambda a, b, c, d: [a, b[:50] + b"\n", c], "line 2: it is not an audit entry"),
        (lambda a, b, c, d: [a, b.replace(b'n":1', b'n":2')], "line 2: it has version 2"),
        (lambda a, b, c, d: [], "no entries"),
    ],
)
def test_the_first_bad_line_is_named(path, tamper, complaint):
    path.write_bytes(b"".join(tamper(*path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(DataError, match=complaint):
        verify(path, ROSTER)


def test_nobody_can_sign_in_another_name(path):
    AuditLog(path, Identity(YORK.key, replace(YORK.certificate, name="leeds"))).append("x", "y")
    with pytest.raises(DataError, match="line 5: 'york' signed it as 'leeds'"):
        verify(path, ROSTER)


@pytest.mark.parametrize(("cut", "kept"), [(1, 4), (2, 3), (200, 3)])
def test_a_crash_in_mid_write_costs_at_most_that_line(path, cut, kept):
    path.write_bytes(path.read_bytes()[:-cut])
    before = job_ids(path)
    assert len(before) == kept
    AuditLog(path, LEEDS).append("started", "next")
    assert job_ids(path) == [*before, "next"]


def test_other_files_are_left_alone(path, tmp_path):
    with pytest.raises(DataError, match="it is by 'leeds'"):
        AuditLog(path, YORK)
    (tmp_path / "table.csv").write_text("a,b\n1,2")
    with pytest.raises(DataError, match="not an audit entry"):
        AuditLog(tmp_path / "table.csv", LEEDS)
    assert (tmp_path / "table.csv").read_text() == "a,b\n1,2"


def test_a_log_outlives_its_key(path):
    new = Identity.create("leeds")
    AuditLog(path, new).append("started", "new")
    roster = Roster.of("localhost:1", HUB.certificate, [new.certificate])
    with pytest.raises(DataError, match=r"line 1: .* not on the roster.*`retired`"):
        verify(path, roster)

    recovered = json.loads(path.read_bytes().splitlines()[0])["certificate"].encode()
    roster = replace(roster, retired=[Certificate.parse(recovered, "line 1")])
    assert len(verify(path, roster)) == 5

    AuditLog(path, LEEDS).append("started", "stolen")
    with pytest.raises(DataError, match="line 6: it is signed by a retired key"):
        verify(path, roster)


def test_two_processes_share_a_log(tmp_path):
    key, _ = generate("hull", tmp_path)
    script = """
import sys
from hedgerow.runtime.audit import AuditLog, Identity
log = AuditLog(sys.argv[1], Identity.load(sys.argv[2]))
print(flush=True)
sys.stdin.read()
for number in range(40):
    log.append("started", str(number))
"""
    command = [sys.executable, "-c", script, tmp_path / "log", key]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as two:
        assert one.stdout.readline() and two.stdout.readline()
        one.stdin.close()
        two.stdin.close()
    roster = Roster.of("localhost:1", HUB.certificate, [Identity.load(key).certificate])
    assert len(verify(tmp_path / "log", roster)) == 80


def log_a_job(path, party, sites, *, coordinates=False, job_hash="j", **changes):
    traffic = {"sent": UP, "received": DOWN}
    if coordinates:
        traffic = {"sent": dict.fromkeys(sites, DOWN), "received": dict.fromkeys(sites, UP)}
    log = AuditLog(path, party)
    log.append("refused", f"earlier at {party.name}", reason="no")
    log.append("started", "a", job={}, job_hash=job_hash, sites=sites)
    log.append("finished", "a", **{"model_hash": "m", **traffic, **changes})


def logs_of_a_job(folder, **at_york):
    for party in PARTIES:
        changes = at_york if party is YORK else {"coordinates": party is HUB}
        log_a_job(folder / party.name, party, ROSTER.names, **changes)
    return [verify(folder / party.name, ROSTER) for party in PARTIES]


@pytest.mark.parametrize(
    ("at_york", "complaint"),
    [
        ({}, None),
        ({"model_hash": None}, None),
        ({"model_hash": "other"}, "different models"),
        ({"job_hash": "other"}, "different descriptions"),
        ({"sent": {"MaskedSum": {"messages": 7, "bytes": 1}}}, "'york' sent 7 messages (1 bytes)"),
        ({"received": {}}, "but the coordinator sent 6 messages (90 bytes)"),
        ({"received": "nonsense"}, "'york' received 0 messages"),
    ],
)
def test_logs_are_compared(tmp_path, at_york, complaint):
    found = compare(logs_of_a_job(tmp_path, **at_york))
    assert [complaint in sentence for sentence in found] == ([True] if complaint else [])


def test_other_logs_expose_a_truncated_one(tmp_path):
    hub, leeds, york = logs_of_a_job(tmp_path)
    assert compare([hub, leeds]) == compare([leeds, york]) == []
    assert compare([hub, york[:1]]) == [
        "Job 'a': 'hub' finished it, but the log of 'york' does not mention it."
    ]
    assert "'hub' does not mention it" in compare([hub[:1], york])[0]
    assert "'york' does not say how it ended" in compare([leeds, york[:2]])[0]


@pytest.mark.parametrize("victim", range(3))
def test_a_party_killed_as_a_job_ends_is_not_disputed_after_a_retry(tmp_path, victim):
    logs = logs_of_a_job(tmp_path)
    retries = [[replace(entry, job_id="b") for entry in log[1:]] for log in logs]
    logs[victim].pop()
    assert compare(logs)
    assert compare(log + retry for log, retry in zip(logs, retries, strict=True)) == []


def test_an_attempt_may_fail_after_a_site_has_finished_but_not_succeed_without_one(tmp_path):
    hub, leeds, york = logs_of_a_job(tmp_path)
    failed_hub, failed_york = ([*log[:2], replace(log[2], event="failed")] for log in (hub, york))
    assert compare([failed_hub, leeds, failed_york]) == compare([failed_hub, leeds, york[:2]]) == []
    assert "'york' says 'failed'" in compare([hub, leeds, failed_york])[0]


def test_a_coordinator_may_be_a_site_and_a_site_may_sit_out(tmp_path):
    roster = Roster.of("localhost:1", HUB.certificate, [HUB.certificate, YORK.certificate])
    log_a_job(tmp_path / "hub", HUB, ["hub"], coordinates=True)
    log_a_job(tmp_path / "hub", HUB, ["hub"])
    AuditLog(tmp_path / "york", YORK).append("refused", "another", reason="no")
    assert compare(verify(tmp_path / name, roster) for name in ("hub", "york")) == []
