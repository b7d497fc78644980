"""The cache of kernels is never stale, and never needed."""

import os
import shutil
import subprocess
import sys

import pytest

from hedgerow import native

HEAD = "from small.native import kernel\n"
INNER = HEAD + "@kernel\ndef inner():\n    return {}\n"
OUTER = HEAD + (
    "from small.inner import inner\nfrom small.sizes import SIZE\n"
    "@kernel\ndef outer():\n    return inner() + SIZE\n"
)
SCRIPT = "from small.outer import outer; print(outer(), len(outer.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    (package := tmp_path / "small").mkdir()
    shutil.copy(native.__file__, package)
    for name, text in {"inner": INNER.format(1), "outer": OUTER, "sizes": "SIZE = 10"}.items():
        (package / f"{name}.py").write_text(text)
    return package


def result_and_hits(package, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", SCRIPT]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


@pytest.mark.slow
def test_a_change_to_what_a_kernel_inlines_is_compiled(package):
    assert [result_and_hits(package) for _ in range(2)] == ["11 0", "11 1"]
    (package / "inner.py").write_text(INNER.format(2))
    assert result_and_hits(package) == "12 0"
    (package / "sizes.py").write_text("SIZE = 20")
    assert result_and_hits(package) == "22 0"


def test_kernels_run_with_nowhere_to_cache_them(package):
    (blocked := package / "__pycache__").touch()  # unlike a mode, this stops root too
    assert result_and_hits(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == "11 0"
