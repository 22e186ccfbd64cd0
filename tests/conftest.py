from uuid import uuid4

import dspy
import pytest
from hypothesis import settings

from support.postgres import find_binaries, postgres
from support.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path_factory):
    """No key, no cache on disk, no price table from the network, and no waits between retries."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("real_model"):
        monkeypatch.setenv("STRATAGEM_CACHE", str(tmp_path_factory.getbasetemp() / uuid4().hex))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setattr("stratagem.runtime.lm.retries.FIRST_WAIT", 0.001)
    monkeypatch.setattr("stratagem.runtime.lm.rate_limiter.WINDOW", 0.01)
    dspy.configure_cache(enable_disk_cache=False)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def database():
    if (binaries := find_binaries()) is None:
        pytest.skip("PostgreSQL is not installed. .ci/run installs it.")
    with postgres(binaries) as url:
        yield url
