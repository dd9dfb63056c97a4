"""`freeze=True` caches what is computed from the parameters until they change."""

import copy
import io

import numpy
import pytest
import torch
from public import counting
from torch import nn
from torch.utils import swap_tensors

import firstlight
from firstlight.backends.host.frozen import Preparations


@pytest.fixture
def preparations(monkeypatch):
    """Return a list that collects the prepared weights of each call."""
    given, call = [], Preparations.__call__

    def noted(self, *weights):
        given.append(call(self, *weights))
        return given[-1]

    monkeypatch.setattr(Preparations, "__call__", noted)
    return given


def frozen_model():
    model = nn.Sequential(nn.Linear(24, 40, bias=False), nn.ReLU())
    return model, firstlight.compile(model, freeze=True, fullgraph=True)


def assert_agree(compiled, model, calls=3, rows=9):
    with torch.no_grad():
        for x in torch.randn(calls, rows, 24):
            torch.testing.assert_close(compiled(x), model(x))


def fused_step(model):
    model(torch.randn(9, 24)).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def compiled_write(model):
    negate = firstlight.compile(lambda weight: weight.data.neg_().sum(), fullgraph=True)
    negate(nn.Parameter(model[0].weight.clone()))
    negate(model[0].weight)


CHANGES = {
    "in place": lambda model: nn.init.normal_(model[0].weight),
    "through data": lambda model: model[0].weight.data[3].neg_(),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(40, 24)),
    "state dict": lambda model: model.load_state_dict({"0.weight": torch.randn(40, 24)}),
    "swapped": lambda model: swap_tensors(model[0].weight, nn.Parameter(torch.randn(40, 24))),
    "storage": lambda model: model[0].weight.untyped_storage().fill_(60),
    "fused optimizer": fused_step,
    "compiled write": compiled_write,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_weight_is_prepared_once_more(name, preparations):
    model, compiled = frozen_model()
    assert_agree(compiled, model)
    CHANGES[name](model)
    with counting() as counts:
        assert_agree(compiled, model)
    assert (counts.replays, counts.captures) == (3, 0)
    assert [kept is preparations[-1] for kept in preparations] == [False] * 2 + [True] * 3
    assert preparations[0] is preparations[1]


def from_numpy(weight):
    array = numpy.ones(weight.shape, numpy.float32)
    weight.data = torch.from_numpy(array)
    return array


LOANS = {
    "numpy": lambda weight: weight.detach().numpy(),
    "from numpy": from_numpy,
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()),
    "dlpack of the parameter": lambda weight: torch.from_dlpack(weight.requires_grad_(False)),
}


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("name", LOANS)
def test_memory_that_another_library_shares_is_read_in_each_call(name, calls_before):
    model, compiled = frozen_model()
    assert_agree(compiled, model, calls_before)
    array = LOANS[name](model[0].weight)
    assert_agree(compiled, model)
    with counting() as counts:
        for _ in range(2):
            array *= -2
            assert_agree(compiled, model)
    assert (counts.replays, counts.captures) == (6, 0)


def test_each_program_sees_a_change_that_another_saw_first():
    model, first = frozen_model()
    second = firstlight.compile(model, freeze=True)
    for _ in range(2):
        assert_agree(first, model)
        assert_agree(second, model)
        model[0].weight.data.neg_()


def test_weights_that_change_before_every_call_are_not_prepared(preparations):
    model, compiled = frozen_model()
    for _ in range(6):
        model[0].weight.data.neg_()
        assert_agree(compiled, model, calls=1)
    assert len(preparations) == 1
    assert_agree(compiled, model, calls=2)
    assert len(preparations) == 3


@pytest.mark.parametrize("requires_grad", [False, True])
def test_reading_a_weight_is_no_change(requires_grad, preparations):
    model, compiled = frozen_model()
    model.requires_grad_(requires_grad)
    address, other = model[0].weight.data_ptr(), firstlight.compile(model)
    for _ in range(3):
        assert_agree(compiled, model)
        assert_agree(other, model, rows=1)
    assert len(preparations) == 8 and all(kept is preparations[0] for kept in preparations)
    assert model[0].weight.data_ptr() == address


def test_weights_made_in_inference_mode_are_watched_too(preparations):
    with torch.inference_mode():
        model, compiled = frozen_model()
        for _ in range(2):
            assert_agree(compiled, model)
            model[0].weight.neg_()
    assert len(preparations) == 5


@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        nn.Module.share_memory,
        lambda model: torch.save(model, io.BytesIO()),
        nn.Module.double,
    ],
)
def test_a_frozen_model_can_be_used_as_any_other(use):
    model, compiled = frozen_model()
    before = model[0].weight.detach().clone()
    assert_agree(compiled, model)
    use(model)
    assert torch.equal(model.float()[0].weight, before)
    model[0].weight.data.neg_()
    assert_agree(compiled, model)


def test_weights_can_be_resized_where_they_may_be_sharded(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    model, compiled = frozen_model()
    storage = model[0].weight.untyped_storage()
    for _ in range(4):
        storage.resize_(0).resize_(4 * 40 * 24)
        nn.init.normal_(model[0].weight)
        assert_agree(compiled, model, calls=1)


def test_training_freezes_nothing(preparations):
    model = torch.nn.Linear(24, 40)
    compiled = firstlight.compile(model, freeze=True)
    with counting() as counts:
        for x in torch.randn(3, 9, 24):
            model.weight.data.neg_()
            torch.testing.assert_close(compiled(x), model(x))
    assert counts.replays == 2 and not preparations
