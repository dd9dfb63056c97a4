"""An exception that leaves a capture holds the caller's own objects."""

import pytest
import torch
from public import running_kernels

import firstlight


def test_an_exception_holds_the_very_values_that_have_changed():
    def program(x, names, fails):
        if fails:
            error = ValueError(names, (names, 0))
            error.names = names
            raise error from KeyError(names)
        return x.sin() * len(names)

    compiled = firstlight.compile(program)
    for i in range(4):
        compiled(torch.randn(4), (f"name {i}", i), False)
    names = ("last name", *range(1))
    with pytest.raises(ValueError, match="last name") as raised:
        compiled(torch.randn(4), names, True)
    error = raised.value
    held = error.args[0], error.args[1][0], error.names, error.__cause__.args[0]
    assert all(x is names for x in held)
    with running_kernels(1):
        x = torch.randn(4)
        torch.testing.assert_close(compiled(x, names, False), x.sin() * 2)
