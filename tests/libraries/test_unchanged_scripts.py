"""Scripts that know nothing of firstlight, under `firstlight run` and eagerly.

They need the extra `libraries`, and pytest collects them only when it is given this folder.
"""

import re
from pathlib import Path

import pytest
import torch
from public import firstlight_command, python

# Each library's own way to read the tensors that it saved.
LOADERS = {
    "trainer": "transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()",
    "accelerate": "accelerate.utils.load_state_dict(f'{folder}/model.safetensors')",
    "lightning": "torch.load(f'{folder}/model.ckpt', weights_only=False)['state_dict']",
    "sentence_transformers": "sentence_transformers.SentenceTransformer(folder).state_dict()",
}
WITHOUT_FIRSTLIGHT = """
import sys
sys.modules["firstlight"] = None  # importing it now fails
import torch, {}
states = []
for folder in sys.argv[1:]:
    states.append(dict({}))
assert states[0]
torch.testing.assert_close(*states)
"""


@pytest.mark.parametrize("library", LOADERS)
def test_it_replays_and_gives_eagers_results_and_checkpoint(library, tmp_path):
    script = Path(__file__).parent / "scripts" / f"with_{library}.py"
    eager, ours = tmp_path / "eager", tmp_path / "ours"
    python(script, eager, TORCHDYNAMO_DISABLE=1)
    summary = firstlight_command("run", script, ours).stderr.splitlines()[-1]

    # Lightning's `log` is a graph break in `training_step`, whose first call captures the model.
    captures, eager_calls = (3, 6) if library == "lightning" else (1, 0)
    pattern = rf"calls 8, captures {captures}, replays (\d+), eager calls {eager_calls}"
    counts = re.search(pattern, summary)
    assert counts and int(counts[1]) >= 7, summary
    torch.testing.assert_close(torch.load(ours / "result.pt"), torch.load(eager / "result.pt"))
    package = "transformers" if library == "trainer" else library
    python("-c", WITHOUT_FIRSTLIGHT.format(package, LOADERS[library]), ours, eager)
    saved = [path for path in ours.rglob("*") if path.is_file()]
    assert not [path for path in saved if b"firstlight" in path.read_bytes()]
