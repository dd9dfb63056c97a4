"""The contract's rule for when a compiled result is eager's."""

import torch


def assert_rounds_alike(actual, expected, exact):
    """Close to eager, or no further from `exact()`, a float64 run, than twice eager's distance."""
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError as error:
        is_comparable = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not (is_comparable and (expected.is_floating_point() or expected.is_complex())):
            raise
        finite = expected.isfinite()
        torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
        truth = exact().to(torch.promote_types(expected.dtype, torch.float64))[finite]
        ours, eagers = ((x[finite] - truth).abs().max() for x in (actual, expected))
        assert ours <= 2 * eagers, f"{ours:.2g} from float64, and eager {eagers:.2g}. {error}"


def assert_all_alike(actual, expected, exact):
    """Each is a dict of tensors and plain values, as is `exact()`, which runs at most once."""
    assert actual.keys() == expected.keys(), f"only one has {sorted(actual.keys() ^ expected)}"
    truths = {}

    def truth(name):
        truths.update(truths or exact())
        return truths[name]

    for name, wanted in expected.items():
        found = actual[name]
        try:
            if torch.is_tensor(wanted) and torch.is_tensor(found):
                assert_rounds_alike(found, wanted, lambda name=name: truth(name))
            else:
                assert type(found) is type(wanted), f"{found!r} is not {wanted!r}"
                assert repr(found) == repr(wanted), f"{found!r} is not {wanted!r}"
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def facts_of(inputs, results):
    """Copies of the values, and all else that a program can see of these tensors.

    A new tensor's version is left out, as some kernels start it above 0, and never under a mode.
    """
    facts, identities, memories = {}, [], []
    for number, tensor in enumerate([*inputs, *results]):
        name, is_strided = f"tensor {number}", tensor.layout is torch.strided
        has_memory = is_strided and tensor.numel() > 0
        identities.append(id(tensor))
        memories.append(tensor.untyped_storage().data_ptr() if has_memory else id(tensor))
        facts[name] = tensor.detach().to_dense().clone()
        facts[f"kind of {name}"] = tensor.layout, tensor.requires_grad
        facts[f"first that is {name}"] = identities.index(id(tensor))
        facts[f"first in the memory of {name}"] = first = memories.index(memories[-1])
        if has_memory:
            pairs = zip(tensor.stride(), tensor.shape, strict=True)
            facts[f"strides of {name}"] = [stride for stride, size in pairs if size > 1]
        if first < len(inputs):
            facts[f"version of {name}"] = tensor._version
    return facts | {"next draw": torch.rand(1)}
