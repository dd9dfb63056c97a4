import os
import sys
import uuid

import pytest
import torch

os.environ["_FIRSTLIGHT_STRICT"] = "1"


def pytest_configure(config):
    config.addinivalue_line("markers", "falls_back(*reasons): allows fall-backs for these reasons")


@pytest.fixture(autouse=True)
def empty_kernel_cache(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("FIRSTLIGHT_CACHE_DIR", str(folder))


@pytest.fixture(autouse=True)
def no_captures_of_other_tests():
    if sharing := sys.modules.get("firstlight.runtime.cache.sharing"):
        sharing.forget_families()


@pytest.fixture(autouse=True)
def allowed_fallbacks(request, monkeypatch):
    """An eager backward, or a graph left on ATen, is an error unless the test is marked for it."""
    reasons = [x for mark in request.node.iter_markers("falls_back") for x in mark.args]
    monkeypatch.setenv("_FIRSTLIGHT_ALLOW", ",".join(reasons))


@pytest.fixture(autouse=True)
def usual_recursion_limit():
    """Inductor raises it for good, and how deep a capture goes depends on it."""
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
