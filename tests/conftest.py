import warnings

import pytest
from hypothesis import settings

from tests.helpers import needs_real_data
from tests.randomness import seed_secrets

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, max_examples=60
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--secrets", default="0", help="the seed of the tests' keys and masks")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    seed_secrets(request.config.option.secrets, request.node.nodeid, fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_secrets(item.config.option.secrets, item.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_real_data.mark in item.iter_markers():
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _warnings_keep_their_places(monkeypatch):
    """The command prints a warning without its file and line, and would make pytest do so too."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
