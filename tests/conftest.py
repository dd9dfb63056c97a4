import os

import pytest
import torch

os.environ["_FIRSTLIGHT_STRICT"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
