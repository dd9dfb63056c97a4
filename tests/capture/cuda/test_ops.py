"""Checks our assumptions about GPU ops against their schemas. This needs no GPU."""

import pytest
import torch

from firstlight.capture import cuda_ops
from firstlight.ir.op import aten_op
from firstlight.ops.table import record_of


def overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def test_a_backward_that_is_tagged_as_random_takes_its_seed_as_an_argument():
    tagged = [x for x in overloads() if torch.Tag.nondeterministic_seeded in x.tags]
    exempt = [op for op in map(aten_op, tagged) if not op.is_random]
    assert "_scaled_dot_product_efficient_attention_backward" in {op.base_name for op in exempt}
    for op in exempt:
        assert {"philox_seed", "rng_state"} & set(op.parameters), op


def test_every_op_that_takes_running_statistics_is_accounted_for():
    """Most of them update the statistics, and their schemas do not say so."""
    undeclared = {
        op.base_name
        for op in map(aten_op, overloads())
        if "running_mean" in op.parameters and not op.is_composite and record_of(op).is_recordable
        if op.parameters.index("running_mean") not in op.writes
        if not any(word in op.base_name for word in ("backward", "functional", "no_"))
    }
    with_twins = {"native_batch_norm", "cudnn_batch_norm"}
    assert undeclared == with_twins


@pytest.mark.parametrize("has_statistics", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_cudnns_batch_norm_writes_its_statistics_only_in_training(training, has_statistics):
    op, x = aten_op(cuda_ops.BATCH_NORM), torch.ones(2)
    statistics = [x if has_statistics else None] * 2
    op = cuda_ops.batch_norm_as_it_behaves(op, [x, x, x, *statistics, training, 0.1, 1e-5])
    expected = ["running_mean", "running_var"] if training and has_statistics else []
    assert [op.parameters[position] for position in op.writes] == expected
