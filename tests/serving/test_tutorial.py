"""docs/lending.md as its reader types it, with a process for each command."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from sys import executable

import pandas as pd
import pytest

from tests.deployment.consortium import PATIENCE, eventually, reserve_port
from tests.serving.lending import call

ROOT = Path(__file__).parents[2]
# A file's name is the last in the paragraph before its block.
BLOCK = re.compile(r"(?:`(\w+\.toml)`(?:.|\n(?!\n))*\n\n)?^```(\w+)\n((?s:.*?))^```", re.MULTILINE)
PROGRAMS = {"python": [executable], "hedgerow": [executable, "-m", "hedgerow"]}


class Reader(ExitStack):
    """Keeps what each command printed. `site` and `serve` go on until the page stops them."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.running, self.printed = folder, {}, {}

    def type(self, line):
        program, *words = shlex.split(line)
        if program == "curl":
            address, path = words[0].split("/")
            eventually(lambda: self._is_up(address))
            self.printed[program] = call(f"//{address}", f"/{path}", json.loads(words[2]))
            return
        self._stop("serve")
        command = [*PROGRAMS[program], *words]
        if words[0] in ("site", "serve"):
            self._stop(words[0])
            self.running[words[0]] = self.enter_context(subprocess.Popen(command, cwd=self.folder))
            self.callback(self.running[words[0]].kill)
            return
        self.printed[words[0]] = subprocess.check_output(
            command, cwd=self.folder, text=True, timeout=PATIENCE
        )

    def _is_up(self, address):
        assert self.running["serve"].poll() is None
        with suppress(OSError):
            return call(f"//{address}", "/health")[0] == 200

    def _stop(self, name):
        if process := self.running.pop(name, None):
            process.send_signal(signal.SIGTERM)
            process.wait(PATIENCE)


@pytest.mark.slow
def test_from_keygen_to_a_served_decision(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    shutil.copy(ROOT / "examples" / "lending_files.py", tmp_path)
    page = (ROOT / "docs" / "lending.md").read_text("utf-8")
    with Reader(tmp_path) as reader:
        for port in (":7443", ":8000"):
            page = page.replace(port, f":{reserve_port(reader)}")
        for name, language, code in BLOCK.findall(page):
            if language == "toml":
                (tmp_path / name).write_text(code)
            elif language == "text":
                assert code in [*reader.printed.values()][-1]
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    reader.type(line)
    printed = reader.printed
    assert "The lift is" in printed["screen"] and "roaming" not in printed["screen"]
    assert 0.7 < float(re.search(r"^auc +(\S+)", printed["train"], re.MULTILINE)[1]) < 0.78
    assert "debt_ratio" in printed["summary"] and "late_bills" not in printed["summary"]
    scores = pd.read_csv(tmp_path / "scores.csv", float_precision="round_trip")
    assert scores.source.value_counts().to_dict() == {"joint": 600, "own": 400}
    status, answer = printed["curl"]
    (decision,) = answer["predictions"]
    assert (status, decision["source"], decision["reason_1"]) == (200, "joint", "debt_ratio")
    assert decision["points"] == scores.points[1] == pytest.approx(520, abs=15)
    assert re.search(r"debt_ratio .* large", printed["drift"])
    assert "The logs agree." in printed["verify-log"]
