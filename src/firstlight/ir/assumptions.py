"""The conditions on symbolic sizes that a capture relies on, which become its size guards."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from firstlight.diagnostics import UNKNOWN_LOCATION, Location
from firstlight.ir.sizes import (
    Algebra,
    Derived,
    Size,
    Sym,
    Symbol,
    atoms_of,
    bare_atom,
    captured,
    exact_quotient,
    largest,
    may_be_small,
    proves,
    smallest,
    terms_of,
    text_of,
    value_of,
)

_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
_BUILDERS = {"//": operator.floordiv, "min": smallest, "max": largest}


@dataclass(frozen=True)
class Condition:
    """The comparison ``size <relation> 0``."""

    size: Sym
    relation: str
    location: Location

    def holds(self, sizes: list[int]) -> bool:
        return _RELATIONS[self.relation](value_of(self.size, sizes), 0)

    def text(self, name: Callable[[Symbol], str]) -> str:
        size = self.size
        left = size.algebra.polynomial({m: k for m, k in size.terms.items() if k > 0})
        return f"{text_of(left, name)} {self.relation} {text_of(left - size, name)}"

    def __str__(self) -> str:
        return self.text(lambda symbol: symbol.name)


class Assumptions:
    """Decides comparisons by the captured values, and records each outcome that it cannot prove.

    Solving an equation eliminates a symbol. ``resolved`` substitutes the solution in older sizes.
    """

    def __init__(self) -> None:
        self.algebra = Algebra()
        self.symbols: list[Sym] = []
        self.location = UNKNOWN_LOCATION  # blamed for what is assumed next
        self.has_oblivious = False  # whether any symbol has been size-oblivious
        self.allows_small = False  # whether a number that is used as a dimension may be 0 or 1
        self.on_specialize: Callable[[int], None] = lambda value: None
        self._equations: list[Condition] = []  # the solved ones, before substitution
        self._others: dict[tuple[Size, str], Location] = {}
        self._solutions: dict[int, Size] = {}  # by the index of an atom
        self._resolved: dict[Sym, Size] = {}

    @property
    def solved(self) -> int:
        """The number of eliminated atoms. Resolved sizes stay valid until it changes."""
        return len(self._solutions)

    def symbol(self, value: int, least: int, name: str, is_unbacked: bool = False) -> Sym:
        symbol = self.algebra.symbol(value, least, name, is_unbacked)
        self.symbols.append(symbol)
        self._others[symbol - least, ">="] = self.location
        return symbol

    def dimension(self, value: int, least: int, name: str, is_unbacked: bool = False) -> Sym:
        """Make a symbol that is size-oblivious if ``least`` is below 2."""
        return self._as_dimension(self.symbol(value, least, name, is_unbacked))

    def _as_dimension(self, size: Sym) -> Sym:
        for symbol in size.symbols:
            symbol.is_dimension = True
        self.has_oblivious |= may_be_small(size)
        return size

    def conditions(self) -> list[Condition]:
        """A replay is right if all of them hold."""
        found = {(self.resolved(size), how): where for (size, how), where in self._others.items()}
        others = [Condition(x, how, at) for (x, how), at in found.items() if isinstance(x, Sym)]
        return [*self._equations, *others]

    def at_least(self, first: Size, second: Size) -> bool:
        difference = self.resolved(first - second)
        holds = captured(difference) >= 0
        self._assume_bound(difference if holds else -difference - 1)
        return holds

    def equal(self, first: Size, second: Size) -> bool:
        difference = self.resolved(first - second)
        if not isinstance(difference, Sym):
            return difference == 0
        if difference.captured == 0:
            self._assume_zero(difference)
        elif not proves(difference - 1 if difference.captured > 0 else -difference - 1):
            self._others.setdefault((difference, "!="), self.location)
        return difference.captured == 0

    def compare(self, function: Callable[[int, int], bool], first: Size, second: Size) -> None:
        """Assume that one of the six comparisons comes out as it does now."""
        if function in (operator.eq, operator.ne):
            self.equal(first, second)
        elif function in (operator.ge, operator.lt):
            self.at_least(first, second)
        else:
            self.at_least(second, first)

    def specialize(self, size: Size) -> int:
        """Assume that the size always has its captured value."""
        now = self.resolved(size)
        if isinstance(now, Sym):
            self._solve(now - now.captured)
        while isinstance(now := self.resolved(size), Sym):
            place = next(iter(now.terms))[0]
            atom = self.algebra.atoms[place]
            if not self._solve(
                self.algebra.atom(place) - atom.captured
            ):  # it has an unbacked symbol
                assert isinstance(atom, Derived)
                for operand in atom.operands:
                    self.specialize(operand)
        return captured(size)

    def specialize_all(self) -> None:
        for place in range(len(self.algebra.atoms)):
            self.specialize(self.algebra.atom(place))

    def exclude_small(self, sizes: Iterable[Size], least: int = 2) -> None:
        """Bound the size-oblivious symbols in these sizes, and specialize those that are less."""
        symbols = {x for n in map(self.resolved, sizes) if isinstance(n, Sym) for x in n.symbols}
        for symbol in sorted(symbols, key=lambda symbol: symbol.number):
            size = self.symbols[symbol.number]
            if symbol.is_oblivious and symbol.captured < least:
                self.specialize(size)
            elif symbol.is_oblivious:
                self.at_least(size, least)

    def extent(self, size: Size) -> Size:
        """A dimension is symbolic only from 2 up, as 0 and 1 change what ops do.

        The exception is a sum of products with size-oblivious symbols, which grows with each.
        """
        if self.allows_small and isinstance(size, Sym) and size.symbol is not None:
            self._as_dimension(size)
        if may_be_small(size):
            size = self.resolved(size)
            if isinstance(size, Sym) and _is_growing(size):
                return size
            self.exclude_small([size])
            size = self.resolved(size)
        if not isinstance(size, Sym) or size.captured < 2:
            return self.specialize(size)
        self.at_least(size, 2)
        return self.resolved(size)

    def resolved(self, size: Size) -> Size:
        if not isinstance(size, Sym) or not self._solutions:
            return size
        if size not in self._resolved:
            self._resolved[size] = sum(
                math.prod(map(self._resolved_atom, monomial), start=factor)
                for monomial, factor in size.terms.items()
            )
        return self._resolved[size]

    def _resolved_atom(self, place: int) -> Size:
        atom = self.algebra.atoms[place]
        if place in self._solutions:
            return self.resolved(self._solutions[place])
        if isinstance(atom, Derived) and not atom.is_opaque:
            operands = tuple(map(self.resolved, atom.operands))
            if operands != atom.operands:
                return self.resolved(_BUILDERS[atom.function](*operands))
        return self.algebra.atom(place)

    def _assume_bound(self, size: Size) -> None:
        if isinstance(size, Sym) and not proves(size):
            self._others.setdefault((size, ">="), self.location)
            self._learn_bound(size)

    def _learn_bound(self, size: Sym) -> None:
        constant = size.terms.get((), 0)
        common = math.gcd(*[factor for monomial, factor in size.terms.items() if monomial])
        fact = (size - constant) // common + constant // common
        assert isinstance(fact, Sym)
        if atom := bare_atom(fact - constant // common):
            atom.least = max(atom.least, -(constant // common))
        elif fact not in self.algebra.facts:
            self.algebra.facts.append(fact)

    def _assume_zero(self, size: Sym) -> None:
        if self._solve(size):
            return
        # Equal products usually have equal factors, such as the batch size of inputs and labels.
        sides = [
            [self.algebra.atom(p) for m, k in size.terms.items() if k * sign > 0 for p in m]
            for sign in (1, -1)
        ]
        degree = max(map(len, size.terms))
        for first, second in itertools.product(*sides) if degree > 1 else ():
            if (
                first is not second
                and captured(first) == captured(second)
                and self._solve(first - second)
            ):
                self.equal(size, 0)
                return
        self._others.setdefault((size, "=="), self.location)

    def _solve(self, size: Size) -> bool:
        """Assume that the size is 0, if that lets one of its atoms be replaced."""
        assert isinstance(size, Sym)
        size = self._without_factors(size)
        place = self._unknown_of(size)
        if place is None:
            return False
        solution = self.algebra.atom(place) - size * size.terms[place,]
        is_oblivious = may_be_small(self.algebra.atom(place))
        if is_oblivious and isinstance(solution, Sym) and not _is_growing(solution):
            return False  # It could be 0 or 1 without looking so.
        if not size.is_unbacked:  # otherwise the check on the op's result enforces the equation
            self._equations.append(Condition(size, "==", self.location))
        for atom in (self.algebra.atoms[p] for monomial in terms_of(solution) for p in monomial):
            if isinstance(atom, Derived) and not size.is_unbacked:
                atom.is_opaque = True  # its operands might contain the atom that it replaces
        self._solutions[place] = solution
        if not isinstance(solution, Sym):
            self.on_specialize(solution)
        self._resolved.clear()
        for (bound, relation), _ in list(self._others.items()):
            now = self.resolved(bound)
            if relation == ">=" and now is not bound and isinstance(now, Sym):
                self._learn_bound(now)
        return True

    def _without_factors(self, size: Sym) -> Sym:
        """Divide out the factors that are never 0."""
        factors: list[Size] = [math.gcd(*size.terms.values())]
        for place in next(iter(size.terms)):
            if self.algebra.atoms[place].least > 0:
                factors.append(self.algebra.atom(place))
        for factor in factors:
            quotient = exact_quotient(size, factor)
            size = quotient if isinstance(quotient, Sym) else size
        return size

    def _unknown_of(self, size: Sym) -> int | None:
        """Choose the atom to solve for: the newest symbol, or else the newest derived atom."""
        atoms, uses = self.algebra.atoms, [place for monomial in size.terms for place in monomial]
        places = [p for p in uses if uses.count(p) == 1 and abs(size.terms.get((p,), 0)) == 1]
        if size.is_unbacked:
            last = max(size.symbols, key=lambda symbol: (symbol.is_unbacked, symbol.number))
            places = [p for p in places if atoms[p] is last]
            places = [p for p in places if not any(self._depends(other, p) for other in uses)]
        return max(places, key=lambda p: (isinstance(atoms[p], Symbol), p), default=None)

    def _depends(self, place: int, other: int) -> bool:
        atom = self.algebra.atoms[place]
        operands = atom.operands if isinstance(atom, Derived) else ()
        return any(other in atoms_of(operand) for operand in operands if isinstance(operand, Sym))


def _is_growing(size: Sym) -> bool:
    atoms = [size.algebra.atoms[place] for monomial in size.terms for place in monomial]
    are_dimensions = all(isinstance(x, Symbol) and (x.is_dimension or x.least >= 2) for x in atoms)
    return are_dimensions and all(factor > 0 for factor in size.terms.values())
