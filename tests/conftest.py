import warnings

import pytest
from hypothesis import settings

from tests.helpers import needs_real_data

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, max_examples=60
)
settings.load_profile("repeatable")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_real_data.mark in item.iter_markers():
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _warnings_keep_their_places(monkeypatch):
    """The command prints a warning without its file and line, and would make pytest do so too."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
