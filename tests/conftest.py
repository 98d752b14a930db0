import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Many Docker images set this. Each of the tests' thousands of child processes would then compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(100_000)  # As `machine.collecting_rarely` does, for the imports of torch and transformers.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # In a background job. Servers would ignore the tests' Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["support.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_remembered_secrets(monkeypatch):
    monkeypatch.setattr("handlerkit.redact._known", set())


@pytest.fixture
def cloud(monkeypatch):
    """An Endpoints API and its Hub on loopback, with this process signed in to them."""
    from support.endpoints import Endpoints  # Here, since the Hub client reads the variables above on import.
    from support.hub import Hub

    with Hub() as hub, Endpoints(hub) as cloud:
        cloud.patch(monkeypatch)
        yield cloud


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The long files go first, so that no core idles while the other finishes one."""

    def length(item):
        if item.get_closest_marker("container") or item.nodeid.startswith("tests/handlers/"):
            return 3
        if item.get_closest_marker("model"):
            return 2
        return int(bool(item.get_closest_marker("slow")))

    longest = {item.path: length(item) for item in sorted(items, key=length)}
    items.sort(key=lambda item: -longest[item.path])


def pytest_collection_finish():
    gc.freeze()  # Every handler that loads in this process asks for a full collection.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
