"""Helpers for tests that use firstlight as its users do."""

import contextlib
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import torch

import firstlight
from firstlight.runtime import build
from firstlight.runtime.cache.sharing import forget_families

ROOT = Path(__file__).parent.parent


def compile_afresh(target, **options):
    """The result makes its own captures, however often this code has been compiled before."""
    forget_families()
    return firstlight.compile(target, **options)


@contextlib.contextmanager
def counting():
    """After the block, this has what the block added to each of `firstlight.stats()`."""
    counts, before = types.SimpleNamespace(), vars(firstlight.stats())
    yield counts
    vars(counts).update({name: n - before[name] for name, n in vars(firstlight.stats()).items()})


@contextlib.contextmanager
def running_kernels(least=1, is_native=True):
    """Graphs must run in the block. If native, all must be, and so many must launch kernels."""
    programs, outer = [], build.watcher

    def watch(built, inputs):
        programs.append(built.program)
        return built.program(*inputs) if outer is None else outer(built, inputs)

    with mock.patch.object(build, "watcher", watch):
        yield
    assert programs
    if is_native:
        assert sum(program.launches > 0 for program in programs) >= least


def assert_replays(compiled, eager, shape=(3, 4), is_native=True):
    """After one call, calls on other values run on kernels and agree with eager."""
    compiled(torch.randn(shape))
    with counting() as counts, running_kernels(2, is_native):
        for x in (torch.randn(shape), torch.randn(shape)):
            torch.testing.assert_close(compiled(x), eager(x))
    assert (counts.replays, counts.captures, counts.eager_calls) == (2, 0, 0)


def python(*args, cwd=None, status=0, **variables):
    """Runs a new Python, with more environment variables, and checks its exit status."""
    command = [sys.executable, *map(str, args)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def firstlight_command(*args, **options):
    return python("-m", "firstlight", *args, **options)
