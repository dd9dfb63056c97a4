import os
import uuid

import pytest
import torch

os.environ["_FIRSTLIGHT_STRICT"] = "1"


@pytest.fixture(autouse=True)
def empty_kernel_cache(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("FIRSTLIGHT_CACHE_DIR", str(folder))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
