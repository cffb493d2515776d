import os
from contextlib import ExitStack

import pytest

from gymwright import Server
from tests.support import lab

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1", TRL_EXPERIMENTAL_SILENCE="1")
for name in [name for name in os.environ if name.startswith(("OPENREWARD_", "GYMWRIGHT_"))]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    lab.reset()
    yield
    lab.GATE.set()


@pytest.fixture
def serve():
    """Serve environments, or a Server, on a real socket; gives the URL."""
    with ExitStack() as stack:

        def start(*environments, **options):
            ready = (
                environments[0] if isinstance(environments[0], Server) else Server(environments, **options)
            )
            return stack.enter_context(ready.listen())

        yield start
        lab.GATE.set()


@pytest.fixture(params=["in process", "over HTTP"])
def place(request, serve):
    """A target for an environment, each way: whatever holds in process must hold over the wire."""
    return serve if request.param == "over HTTP" else lambda environment, **_: environment
