"""Python state that a compiled call reads, and its side effects."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import math
import random
import sys
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
from outcomes import fed, like_eager
from torch import nn

import firstlight


@like_eager()
def test_array_library_scalars_and_functions(compile):
    config = {"width": 16, "on": np.True_}

    @compile
    def f(x):
        scale = np.sqrt(config["width"]) * np.float32(2) if config["on"] else np.log2(8)
        return (x / scale).reshape(int(np.prod(x.shape)))

    yield fed(f)
    config["width"] = 25
    yield fed(f)
    config["on"] = np.False_
    yield fed(f)


@like_eager()
def test_array_changed_in_place(compile):
    weights = np.ones(4, dtype=np.float32)
    f = compile(lambda x: x * torch.from_numpy(weights) * weights[0])
    yield fed(f)
    weights[:2] = 3
    yield fed(f)


@like_eager()
def test_tensors_as_keys_and_in_sets(compile):
    a, b = torch.ones(4), torch.zeros(4)
    scales, skipped = {a: 2.0, b: 3.0}, {b}
    f = compile(lambda x, key: x * scales[key] + (key in skipped) + (x + 1 in skipped))
    for key in (a, b):
        yield fed(lambda x, key=key: f(x, key))
    scales[b] = -1.0
    skipped.clear()
    yield fed(lambda x: f(x, b))


@like_eager()
def test_state_carried_from_call_to_call(compile):
    history, state = collections.deque(maxlen=1), {"hidden": torch.zeros(2, 4)}

    @compile
    def f(x):
        state["hidden"] = (state["hidden"] + x).tanh()
        history.append(state["hidden"].sum())
        return state["hidden"]

    yield lambda: (f(torch.randn(2, 4)) is state["hidden"], state, list(history))


@like_eager()
def test_cached_tensor_is_shared_and_follows_a_clear(compile):
    fill = [1.0]
    mask = functools.lru_cache(lambda size: torch.full((size,), fill[0]))
    f = compile(lambda x: x + mask(x.shape[1]))
    yield fed(f)
    mask(4).add_(1)
    yield fed(f)
    fill[0] = 5.0
    mask.cache_clear()
    yield fed(f)


@like_eager()
def test_structured_results_and_copies(compile):
    @dataclasses.dataclass(slots=True)
    class Output:
        top: tuple
        options: dict

    defaults = {"sizes": [1, 2]}

    @compile
    def f(x):
        options = copy.deepcopy(defaults)
        options["sizes"].append(f"{x.shape} {x.dtype} {x.device}")
        x = x * math.prod(x.shape)
        x.note = options
        return Output(x.max(1), options), x

    def stage():
        output, x = f(torch.randn(2, 4))
        return type(output.top), output.top.values, output.options, x.note is output.options

    yield stage
    defaults["sizes"].pop()
    yield stage


@like_eager()
def test_logging_costs_nothing_until_it_is_on(compile):
    logger, lines = logging.Logger("quiet", logging.INFO), []
    logger.addHandler(logging.Handler())
    logger.handlers[0].emit = lambda record: lines.append((record.getMessage(), record.funcName))

    @compile
    def f(x):
        logger.debug("shape %s", x.shape)
        return x + 1

    yield fed(f)
    logger.setLevel(logging.DEBUG)
    logger._cache.clear()  # No manager clears this logger's cache.
    yield fed(f)
    yield lines


@like_eager()
def test_branches_and_loops_on_data(compile):
    @compile
    def f(x):
        while x.abs().max() > 1:
            x = x / 4
        return x.neg() if (x > 0).all() else x, [n > 0 for n in x.sign().int().tolist()]

    for base in (2.0, -2.0, 9.0):
        yield lambda base=base: f(base + torch.rand(3))


@like_eager(1)
def test_error_leaves_the_state_that_eager_leaves(compile):
    total, log = torch.zeros(3), []

    @compile
    def f(x, index):
        total.add_(torch.rand(3))
        log.append(len(x))
        try:
            return x[index].sum()
        finally:
            total.mul_(0.5)

    for index in (1, 7, 2):
        yield lambda index=index: f(torch.randn(3), torch.tensor([index]))
        yield total, log


@like_eager(1)
def test_error_that_the_program_catches(compile):
    @compile
    def f(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return matrix * 0

    for sign in (1, -1, 1):
        yield lambda sign=sign: f(sign * torch.diag(torch.rand(2) + 1))


@like_eager()
def test_random_streams(compile):
    generator = torch.Generator().manual_seed(1)

    @compile
    def f(x):
        torch.rand(2)  # The result is unused, but the op advances the generator.
        return nn.functional.dropout(x, 0.5) + torch.randn(4, generator=generator)

    yield fed(f)
    generator.manual_seed(2)
    yield fed(f)
    yield generator.get_state()


@like_eager()
def test_seeding_inside_the_call(compile):
    @compile
    def f(x):
        torch.manual_seed(3)
        random.seed(4)
        return x + torch.rand(4) + random.random()

    yield fed(f)


@like_eager()
def test_compiled_functions_call_each_other_and_themselves(compile):
    inner = compile(lambda x: x.sin())

    @compile
    def power(x, n):
        return inner(x) if n == 0 else x * power(x, n - 1)

    yield fed(inner)
    yield fed(lambda x: power(x, 3))
    inner = compile(lambda x: x.cos())
    yield fed(lambda x: power(x, 3))


@like_eager()
def test_under_a_tracer_and_a_profile_function(compile):
    def tracer(frame, event, arg):
        return tracer

    f, before = compile(nn.Linear(4, 2)), (sys.gettrace(), sys.getprofile())
    sys.settrace(tracer)
    sys.setprofile(tracer)
    try:
        yield fed(f)
        yield sys.gettrace() is sys.getprofile() is tracer
    finally:
        sys.settrace(before[0])
        sys.setprofile(before[1])


def test_threads_capture_and_replay_at_once_in_their_own_modes():
    layer = nn.Linear(4, 4)
    compiled, barrier, wrong = firstlight.compile(layer), threading.Barrier(3), []

    def work(has_gradients):
        barrier.wait()
        with torch.set_grad_enabled(has_gradients):
            for _ in range(5):
                x = torch.randn(2, 4)
                y = compiled(x)
                wrong.append(y.requires_grad != has_gradients or (y - layer(x)).abs().max() > 1e-5)

    replays = firstlight.stats().replays
    threads = [threading.Thread(target=work, args=(on,)) for on in (True, False, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(wrong), any(wrong)) == (15, False)
    assert firstlight.stats().replays > replays


def test_traceback_names_the_line_in_the_first_call_and_in_later_ones():
    def pick(x, index):
        return x[index] + 1

    def line(function):
        with pytest.raises(IndexError) as caught:
            function(torch.randn(3), torch.tensor([5]))
        return [e.lineno for e in traceback.extract_tb(caught.tb) if e.name == "pick"]

    compiled, replays = firstlight.compile(pick), firstlight.stats().replays
    assert line(compiled) == line(pick) != []
    for _ in range(2):
        compiled(torch.randn(3), torch.tensor([1]))
    assert firstlight.stats().replays > replays
    assert line(compiled) == line(pick)


@pytest.mark.filterwarnings("ignore::firstlight.FallbackWarning")
@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("ending", ["returns", "refuses", "raises"])
def test_no_tensor_outlives_its_call_without_a_collection(has_gradients, ending):
    references = []

    class Net(nn.Linear):
        def forward(self, x):
            hidden = sum(super(Net, self).forward(part) for part in x).relu()
            references.append(weakref.ref(hidden))
            if getattr(self, "absent", ending) == "refuses":
                print(end="")
            if ending == "raises":
                raise KeyError
            return hidden * 2

    compiled, replays = firstlight.compile(Net(4, 4)), firstlight.stats().replays
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(2, 4)
            references.append(weakref.ref(x))
            with torch.set_grad_enabled(has_gradients):
                try:
                    references.append(weakref.ref(compiled(x)))
                except KeyError:
                    assert ending == "raises"
            del x
            assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    assert (firstlight.stats().replays > replays) == (ending != "raises")
