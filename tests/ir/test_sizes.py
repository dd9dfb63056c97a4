"""The algebra of sizes against Python's integers."""

import operator
import random

import pytest

from firstlight.ir.assumptions import Assumptions
from firstlight.ir.sizes import (
    UndecidedError,
    exact_quotient,
    hint,
    largest,
    proves,
    smallest,
    source_of,
    value_of,
)

ARITHMETIC = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
ARITHMETIC += [(largest, max), (smallest, min)]


def symbols(*hints):
    assumptions = Assumptions()
    return assumptions, [assumptions.symbol(n, 2, f"n{i}") for i, n in enumerate(hints)]


def random_size(rng, leaves, depth):
    """A size, and a function that computes it from integers."""
    if depth == 0:
        i, constant = rng.randrange(len(leaves)), rng.randint(-6, 9)
        return (leaves[i], lambda v: v[i]) if rng.random() < 0.7 else (constant, lambda _: constant)
    left, f = random_size(rng, leaves, depth - 1)
    if rng.random() < 0.35:
        i, divisor = rng.randrange(len(leaves)), rng.choice([2, 3, 4, 6, -2, None])
        op = rng.choice([operator.floordiv, operator.mod])
        return op(left, divisor or leaves[i]), lambda v: op(f(v), divisor or v[i])
    right, g = random_size(rng, leaves, rng.randrange(depth))
    ours, pythons = rng.choice(ARITHMETIC)
    return ours(left, right), lambda v: pythons(f(v), g(v))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_and_proofs_hold_at_other_values(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(150):
        hints = [rng.randint(2, 12) for _ in range(3)]
        _, leaves = symbols(*hints)
        size, compute = random_size(rng, leaves, 3)
        assert hint(size) == compute(hints)
        proofs += proves(size)
        for _ in range(10):
            values = [rng.randint(2, 30) for _ in range(3)]
            assert value_of(size, values) == compute(values)
            assert eval(source_of(size), {"sizes": values}) == compute(values)
            assert not proves(size) or compute(values) >= 0
    assert proofs > 30


@pytest.mark.parametrize("seed", range(4))
def test_answers_stay_true_wherever_the_conditions_hold(seed):
    rng, fitting = random.Random(seed), 0
    for _ in range(150):
        hints = [rng.randint(2, 5) for _ in range(3)]
        assumptions, leaves = symbols(*hints)
        answers = []
        for _ in range(4):
            (left, f), (right, g) = (random_size(rng, leaves, rng.randrange(3)) for _ in "lr")
            ask, op = rng.choice(
                [(assumptions.equal, operator.eq), (assumptions.at_least, operator.ge)]
            )
            if rng.random() < 0.2:
                right = hint(left)
                g = lambda _, value=right: value  # noqa: E731
                ask, op = (
                    (lambda x, _, a=assumptions: a.specialize(x) == a.resolved(x)),
                    operator.eq,
                )
            answers.append((left, f, g, op, ask(left, right)))
        conditions = assumptions.conditions()
        assert all(condition.holds(hints) for condition in conditions)
        for _ in range(30):
            values = [rng.randint(2, 7) for _ in range(3)]
            if values != hints and all(condition.holds(values) for condition in conditions):
                fitting += 1
                for left, f, g, op, answer in answers:
                    assert op(f(values), g(values)) == answer
                    assert value_of(assumptions.resolved(left), values) == f(values)
    assert fitting > 300


def test_equal_sizes_are_one_object():
    _, (a, b) = symbols(4, 4)
    assert (a + 1) * (b - 1) is a * b + b - a - 1
    assert a != b
    assert exact_quotient(4 * a * b + 4 * b, a + 1) is 4 * b
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 is (a + 3) // 4


def test_an_order_is_answered_only_if_it_is_certain():
    assumptions, (a, b) = symbols(9, 4)
    assert a * b > a
    with pytest.raises(UndecidedError):
        _ = a > b
    assert assumptions.at_least(a, b + 2)
    assert 4 * a * a > 4 * a * b
    assert [str(condition) for condition in assumptions.conditions()][-1] == "n0 >= n1 + 2"


def test_a_size_that_must_divide_becomes_a_multiple():
    assumptions, (a,) = symbols(12)
    assert assumptions.equal(a % 4, 0)
    assert exact_quotient(assumptions.resolved(a), 4) is assumptions.resolved(a // 4)
    assert assumptions.equal(a // 4 % 3, 0)
    assert exact_quotient(assumptions.resolved(a), 12) is not None


def test_equal_products_get_equal_factors():
    assumptions, (a, b, c, d) = symbols(3, 5, 3, 5)
    assert assumptions.equal(a * (b - 1), c * (d - 1))
    assert [assumptions.resolved(size) for size in (c, d)] == [a, b]
