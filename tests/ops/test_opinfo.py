"""A seeded slice of PyTorch's own samples, for every op that has a lowering."""

import random
import warnings

import pytest
import torch
from ops.opinfo import check_sample

SAMPLES = 2
# These are library calls, and slow to sample.
ELSEWHERE = ("linalg.", "fft.", "signal.", "special.", "svd", "pca", "lu", "jiterator", "sparse.")


@pytest.fixture(autouse=True)
def one_thread():
    """The samples are tiny, and threads that wait for each other only slow them down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("dtypes", "with_gradients", "fewest"),
    [
        ((torch.float32,), False, 380),
        ((torch.bfloat16, torch.float16, torch.float64), False, 340),
        ((torch.int64, torch.uint8, torch.bool), False, 200),
        ((torch.float32,), True, 400),
    ],
    ids=["float32", "other floats", "integers", "gradients"],
)
def test_samples_agree_with_eager(dtypes, with_gradients, fewest):
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

        compared = 0
        for info in op_db:
            rng = random.Random(info.name)
            dtype = rng.choice(dtypes)
            supported = info.supported_backward_dtypes if with_gradients else info.supported_dtypes
            if info.name.startswith(ELSEWHERE) or dtype not in supported("cpu"):
                continue
            # `sample_inputs` would inspect the whole stack for each sample.
            samples = list(info.sample_inputs_func(info, "cpu", dtype, with_gradients))
            for sample in rng.sample(samples, min(SAMPLES, len(samples))):
                try:
                    compared += check_sample(info, sample, with_gradients)
                except AssertionError as error:
                    error.add_note(f"{info.name}: {sample.summary()}")
                    raise
    assert compared >= fewest
