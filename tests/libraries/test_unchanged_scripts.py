"""Scripts that know nothing of firstlight, under `firstlight run` and eagerly.

They need the extra `libraries`, and pytest collects them only when it is given this folder.
"""

import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from public import firstlight_command, python


def weights(folder):
    if not (folder / "model.ckpt").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    return torch.load(folder / "model.ckpt", weights_only=True)["state_dict"]


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning", "sentence_transformers"])
def test_it_replays_and_gives_eagers_results_and_checkpoint(library, tmp_path):
    script = Path(__file__).parent / "scripts" / f"with_{library}.py"
    eager, ours = tmp_path / "eager", tmp_path / "ours"
    python(script, eager, TORCHDYNAMO_DISABLE=1)
    summary = firstlight_command("run", script, ours).stderr.splitlines()[-1]

    counts = re.search(r"calls 8, captures 1, replays (\d+), eager calls 0", summary)
    assert counts and int(counts[1]) >= 7, summary
    torch.testing.assert_close(torch.load(ours / "result.pt"), torch.load(eager / "result.pt"))
    torch.testing.assert_close(weights(ours), weights(eager))
    saved = [path for path in ours.rglob("*") if path.is_file()]
    assert not [path for path in saved if b"firstlight" in path.read_bytes()]
