"""`hedgerow serve` and its partner as real processes. Run alone, it takes the number of ids."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

import hedgerow as hr
from benchmarks.tools import HEDGEROW, Setting, loopback_bytes
from hedgerow.federation.channel import View
from hedgerow.runtime.identity import Identity, generate
from hedgerow.runtime.roster import Roster

N_COLUMNS, N_TRAINING, N_REQUESTS, N_CLIENTS = 10, 20_000, 800, 8
POLICY = """actions = ["serve"]
strategies = ["buckets"]
allow_reasons = true
allow_few_columns = true  # which the reasons of buckets need
"""


def speed(setting, n_ids=10_000_000):
    """Noisy buckets train quickest, and their models are scored as two-party ones are."""
    folder, rng = setting.scratch / "serving", np.random.default_rng(0)
    (folder / "telco.models").mkdir(parents=True)

    def table(prefix, ids):
        values = rng.standard_normal((len(ids), N_COLUMNS), np.float32)
        return pd.DataFrame(values).add_prefix(prefix).assign(customer=ids)

    telco = table("t", rng.permutation(n_ids) + 7_000_000_000)
    telco.to_parquet(folder / "telco.parquet")
    telco = telco.sample(N_TRAINING, random_state=0).reset_index(drop=True)
    bank = table("b", telco.customer)
    risk = np.sin(bank.filter(like="b")).sum(axis=1) + np.sin(telco.filter(regex=r"t\d")).sum(
        axis=1
    )
    tables = {"bank": bank.assign(y=risk + rng.logistic(size=N_TRAINING) > 0), "telco": telco}
    estimator = hr.BoostingClassifier(100, max_depth=5, protocol="buckets", epsilon=4)
    model = estimator.fit(hr.simulate(tables, id="customer"), "y").model_
    model.save(folder / "model")
    model.parts["telco"].save(folder / "telco.models" / f"part-{model.overview.outline.name}.json")
    expected = estimator.predict_proba(hr.simulate(tables, id="customer"))[:, 1]
    rows = bank.to_dict("records")

    with ExitStack() as stack:
        began = time.perf_counter()
        port, processes = _start(stack, folder)
        started = f"{time.perf_counter() - began:.0f}"
        cases = [(1, 0), (N_CLIENTS, 0), (1, 4)]
        measured = [
            _timed(port, processes, rows, expected, i * N_REQUESTS, n_clients, reasons)
            | {"Round trips": _round_trips(model, telco, rows[0], reasons), "Start, s": started}
            for i, (n_clients, reasons) in enumerate(cases)
        ]
        first = len(cases) * N_REQUESTS
        reloading = _timed(port, processes, rows, expected, first, 1, 0, _reload(folder))
        return [*measured, measured[0] | reloading | {"Clients": "1, during a reload"}]


def _reload(folder):
    """Have the partner read its table again. Returns a test of whether it has finished."""
    (folder / "telco.parquet").touch()
    time.sleep(1.5)  # for it to notice, and for the file to rest
    return lambda: "Reloaded" in (folder / "telco.log").read_text()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def _start(stack, folder):
    keys = {name: generate(name, folder)[0] for name in ("bank", "telco")}
    sites, port = [Identity.load(key).certificate for key in keys.values()], _free_port()
    Roster.of(f"127.0.0.1:{_free_port()}", sites[0], sites).save(folder / "roster")
    (folder / "policy").write_text(POLICY)
    commands = {
        "bank": ["serve", "model", "--http", f"127.0.0.1:{port}", "--reasons", "4"],
        "telco": ["site", "telco.parquet", "--id", "customer", "--policy", "policy"],
    }
    processes = []
    for name, arguments in commands.items():
        command = [*HEDGEROW, *arguments, "--federation", "roster", "--key", keys[name]]
        log = stack.enter_context((folder / f"{name}.log").open("w"))
        processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=log)))
        stack.callback(processes[-1].kill)
    while all(process.poll() is None for process in processes):
        with suppress(OSError):
            (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/health")
            if connection.getresponse().status == 200:
                return port, processes
        time.sleep(0.2)
    raise RuntimeError("".join(log.read_text() for log in folder.glob("*.log")))


def _timed(port, processes, rows, expected, first, n_clients, reasons, is_over=None):
    def client(places):
        connection, seconds = http.client.HTTPConnection("127.0.0.1", port), []
        for place in places:
            body = json.dumps({"rows": [rows[place]], "reasons": reasons}).encode()
            began = time.perf_counter()
            connection.request("POST", "/score", body, {"Content-Type": "application/json"})
            reply = json.loads(connection.getresponse().read())
            assert "predictions" in reply, reply
            (answer,) = reply["predictions"]
            seconds.append(time.perf_counter() - began)
            assert (answer["source"], answer["probability_True"]) == ("joint", expected[place])
            if is_over and is_over():
                break
        return seconds

    def cpu_seconds():
        stats = (Path(f"/proc/{process.pid}/stat").read_text().split() for process in processes)
        return np.array([int(stat[13]) + int(stat[14]) for stat in stats]) / os.sysconf(
            "SC_CLK_TCK"
        )

    shares = np.array_split(
        np.arange(first, N_TRAINING if is_over else first + N_REQUESTS), n_clients
    )
    began, cpu, sent = time.perf_counter(), cpu_seconds(), loopback_bytes()
    with ThreadPoolExecutor(n_clients) as pool:
        seconds = np.concatenate(list(pool.map(client, shares)))
    rate, cpu = len(seconds) / (time.perf_counter() - began), cpu_seconds() - cpu
    return {
        "Clients": n_clients,
        "Reasons": reasons,
        "Median, ms": f"{np.median(seconds) * 1000:.1f}",
        "95%, ms": f"{np.quantile(seconds, 0.95) * 1000:.1f}",
        "Longest, ms": f"{seconds.max() * 1000:.0f}",
        "Requests a second": f"{rate:.0f}",
        "CPU ms a request: holder + partner": " + ".join(
            f"{s * 1000 / len(seconds):.1f}" for s in cpu
        ),
        "kB a request": f"{(loopback_bytes() - sent) / len(seconds) / 1000:.0f}",
    }


def _round_trips(model, telco, row, reasons):
    """In a rehearsal, which sends the same messages."""
    with hr.serve(model, {"telco": telco}, reasons=reasons) as service:
        service.holder.observer = view = View()
        service.score([row])
    return round_trips(view)


def round_trips(view):
    """Of the label holder's first request."""
    events = [event for event in view if event.peer]
    start = next(at for at, event in enumerate(events) if getattr(event.content, "requests", None))
    names = [type(event.content).__name__ for event in events]
    end = next(at for at in range(start + 1, len(names)) if names[at] in ("Ask", "Stop"))
    return [step for step, _ in groupby(e.step for e in events[start:end])].count("received")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*speed(Setting(None, Path(scratch), None), int(sys.argv[1])), sep="\n")
