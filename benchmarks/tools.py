"""Running and measuring processes, and writing the workloads' files."""

import json
import os
import runpy
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEDGEROW = [sys.executable, "-m", "hedgerow"]
REPEATS = 3


@dataclass(frozen=True)
class Setting:
    shared: Path  # has `data` and `peers`
    scratch: Path
    secretflow: str | None
    optbinning: str = sys.executable

    def workload(self, name, sites=3):
        """The site files and the test file of H0, H1 or H10 (H1 with ten times the rows)."""
        folder = self.scratch / f"{name}-{sites}"
        if not folder.exists():
            workloads = runpy.run_path(str(self.shared / "peers" / "workload.py"))
            workloads["ROWS"]["H10"] = 10 * workloads["ROWS"]["H1"]
            workloads["write"](name, folder, sites)
        return [folder / f"site{i}.parquet" for i in range(sites)], folder / "test.parquet"


def measure(*command, **environment):
    """What a command printed as JSON, with the whole process's time, memory and traffic."""
    began, sent = time.perf_counter(), loopback_bytes()
    # A forked child would start with this process's peak memory, so a small one runs the command.
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launcher, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    *lines, peak, cpu_seconds = done.stdout.splitlines()
    printed = [json.loads(line) for line in lines if line.startswith("{")]
    return (printed[-1] if printed else {}) | {
        "process_seconds": time.perf_counter() - began,
        "process_cpu_seconds": float(cpu_seconds),  # with its children's
        "peak_mb": int(peak) / 1024,  # of the largest process
        "loopback_mb": (loopback_bytes() - sent) / 1e6,
    }


_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss)
print(usage.ru_utime + usage.ru_stime)
"""


def side_by_side(runs, key="seconds"):
    """Take turns, so that a slow spell of the machine hits all alike. Each one's median run."""
    results = [[run() for run in runs] for _ in range(REPEATS)]
    return [sorted(each, key=lambda r: r[key])[REPEATS // 2] for each in zip(*results, strict=True)]


def train(*arguments, out):
    return measure(*HEDGEROW, "train", *arguments, "--out", out, "--json")


def loopback_bytes():
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")
