"""A consortium in one folder and on the loopback, with sites as processes or as threads."""

import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

import hedgerow as hr
from hedgerow.cli.main import main
from hedgerow.runtime.audit import AuditLog
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.network import dial
from hedgerow.runtime.roster import Roster
from hedgerow.runtime.site import Site
from hedgerow.runtime.sources import LoadedTable

NAMES = ("leeds", "york", "hull")
PATIENCE = 180  # seconds; reached only when a test is about to fail


def patients(seed, rows=200):
    random = np.random.default_rng(seed)
    age, dose = random.integers(18, 90, rows), random.normal(size=rows).round(2)
    ward = random.choice(["east", "north", "west"], rows)
    risk = (age - 50) / 20 + dose + (ward == "east") + random.normal(size=rows)
    dose[random.random(rows) < 0.1] = np.nan
    ill = np.where(risk > 0, "yes", "no")
    return pd.DataFrame({"age": age, "dose": dose, "ward": ward, "ill": ill})


def tables(names=NAMES):
    return {name: patients(seed) for seed, name in enumerate(names)}


def fit(sites, trees=3, *, min_leaf=20, **options):
    """The fitted model, which equals another only if every bit does."""
    estimator = hr.BoostingClassifier(trees, max_depth=3, min_samples_leaf=min_leaf)
    return estimator.fit(sites, "ill", **options).model_


class Outcome(NamedTuple):
    failed: bool
    out: str
    err: str


def hedgerow(*arguments):
    """Run a command in this process."""
    out, err, code = io.StringIO(), io.StringIO(), None
    argv = ["hedgerow", *map(str, arguments)]
    with patch("sys.argv", argv), patch("logging.basicConfig"):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main()
        except SystemExit as end:
            code = end.code
    return Outcome(bool(code), out.getvalue(), err.getvalue() + (code if type(code) is str else ""))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def reserve_port(stack):
    """Linux gives a bound port to no other test, yet lets a server that names it listen there."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Consortium(ExitStack):
    """Set up as docs/deployment.md says. Leaving the `with` block ends all that it started."""

    def __init__(self, folder, names=NAMES):
        super().__init__()
        self.folder, self.names, self.port = Path(folder), list(names), reserve_port(self)
        for name in ("hub", *names):
            assert not hedgerow("keygen", name, "--out", folder).failed
        self.files = {name: self.folder / f"{name}.csv" for name in names}
        for name, table in tables(names).items():
            table.to_csv(self.files[name], index=False)
        self.roster = self.write_roster("federation.toml", self.port)
        self.as_hub = ["--federation", self.roster, "--key", self.key("hub")]

    def key(self, name):
        return self.folder / f"{name}.key"

    def log(self, name):
        return self.folder / f"{name}.audit.jsonl"

    def records(self, name):
        *whole_lines, _ = self.log(name).read_text().split("\n")
        return [json.loads(line) for line in whole_lines]

    def events(self, name):
        return [record["event"] for record in self.records(name)]

    def write_roster(self, file, port, names=None):
        lines = [f'address = "127.0.0.1:{port}"', 'coordinator = "hub.crt"', "[sites]"]
        lines += [f'{name} = "{name}.crt"' for name in names or self.names]
        (self.folder / file).write_text("\n".join(lines))
        return self.folder / file

    def listen(self, wait=PATIENCE, **options):
        return hr.listen(self.roster, key=self.key("hub"), wait=wait, **options)

    def in_memory(self):
        return hr.simulate(self.files)

    def python(self, *arguments, **streams):
        command = [sys.executable, *map(str, arguments)]
        process = self.enter_context(subprocess.Popen(command, **streams))
        self.callback(process.kill)
        return process

    def start_process(self, name, *options, roster=None, **streams):
        if not {"--study", "--label", "--id"} & set(options):
            options = (*options, "--label", "ill")
        return self.python(
            "-m", "hedgerow", "site", self.files[name],
            "--federation", roster or self.roster, "--key", self.key(name), *options, **streams,
        )  # fmt: skip

    def start_thread(self, name, policy=None, **site_options):
        agent = ThreadAgent(self, name, policy or hr.Policy(), site_options)
        self.callback(agent.stop)
        return agent

    def start_threads(self, policy=None, **own_policies):
        return {n: self.start_thread(n, own_policies.get(n, policy)) for n in self.names}


class ThreadAgent:
    """As `hedgerow site`, but quick to start, and it can be stopped."""

    def __init__(self, consortium, name, policy, site_options):
        study = site_options.pop("study", None)
        self._roster = Roster.load(consortium.roster)
        self._identity = Identity.load(consortium.key(name))
        self._site = Site(
            name,
            self._identity.key,
            self._roster.keys,
            LoadedTable(consortium.files[name], policy, study=study and hr.Study.of(study)),
            policy,
            record=AuditLog(consortium.log(name), self._identity).append,
            **site_options,
        )
        self._pipe, self._stopping = None, threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        while self._thread.is_alive():
            if self._pipe:
                self._pipe.abort("was stopped")
            self._thread.join(0.01)

    def _serve(self):
        while not self._stopping.wait(0.01):
            with (
                suppress(hr.HedgerowError, OSError),
                dial(self._roster, self._identity, wait=0) as pipe,
            ):
                self._pipe = pipe
                self._site.serve(pipe)


class Relay(ExitStack):
    """Carries TCP connections to a port on the loopback, until they are cut."""

    def __init__(self, target):
        super().__init__()
        self._target, self._ends = target, []
        self._server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._server.getsockname()[1]
        self.callback(self.cut)
        self.callback(_hang_up, self._server)
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        _hang_up(*self._ends)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    near.close()
                    continue
                self._ends += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, sink):
    with source, suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def read_until(terminal, text):
    """What a program has written to its terminal, up to `text`."""
    os.set_blocking(terminal, False)
    shown = bytearray()

    def has_appeared():
        with suppress(BlockingIOError):
            shown.extend(os.read(terminal, 1 << 16))
        return text.encode() in shown

    eventually(has_appeared)
    return shown.decode()
