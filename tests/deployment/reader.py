"""A tutorial as its reader types it, with a process for each command."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from sys import executable

from tests.deployment.consortium import PATIENCE, eventually, reserve_port
from tests.serving.lending import call

ROOT = Path(__file__).parents[2]
# A file's name is the last in the paragraph before its block.
BLOCK = re.compile(r"(?:`(\w+\.toml)`(?:.|\n(?!\n))*\n\n)?^```(\w+)\n((?s:.*?))^```", re.MULTILINE)
PROGRAMS = {"python": [executable], "hedgerow": [executable, "-m", "hedgerow"]}


def follow(page, folder):
    """What each command last printed. A block of text must be in what the one before it printed."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    for script in re.findall(r"\]\(\.\./(examples/\w+\.py)\)", text):
        shutil.copy(ROOT / script, folder)
    with Reader(folder) as reader:
        for port in (":7443", ":8000"):
            text = text.replace(port, f":{reserve_port(reader)}")
        for name, language, code in BLOCK.findall(text):
            if language == "toml":
                (folder / name).write_text(code)
            elif language == "text":
                assert code.rstrip() in reader.last
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    reader.type(line)
    return reader.printed


class Reader(ExitStack):
    """`serve` goes on until the next command, and `site` until its party starts another."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.running, self.printed, self.last = folder, {}, {}, ""
        self.place = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(ROOT / "src")}}

    def type(self, line):
        line, _, file = line.partition(" > ")
        program, *words = shlex.split(line)
        if program == "curl":
            address, path = words[0].split("/")
            eventually(lambda: self._is_up(address))
            self.printed[program] = call(f"//{address}", f"/{path}", json.loads(words[2]))
            return
        self._stop("serve")
        command = [*PROGRAMS[program], *words]
        if words[0] in ("site", "serve"):
            self._stop(name := words[words.index("--key") + 1] if words[0] == "site" else "serve")
            self.running[name] = self.enter_context(subprocess.Popen(command, **self.place))
            self.callback(self.running[name].kill)
            return
        self.printed[words[0]] = self.last = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            text=True,
            timeout=PATIENCE,
            check=words[0] != "check",  # which fails if it finds something
            **self.place,
        ).stdout
        if file:
            (self.folder / file).write_text(self.last)

    def _is_up(self, address):
        assert self.running["serve"].poll() is None
        with suppress(OSError):
            return call(f"//{address}", "/health")[0] == 200

    def _stop(self, name):
        if process := self.running.pop(name, None):
            process.send_signal(signal.SIGTERM)
            process.wait(PATIENCE)
