"""Sizes that vary from call to call, as polynomials with floor division, min and max.

A size is an int or a ``Sym``. Syms are interned, so ``==`` and ``is`` compare their structure, and
a result that is constant is an int. An ordering is answered only if it holds for all the values
that the symbols can take, and otherwise raises ``UndecidedError``.

At run time the symbols' values are in one list, by ``Symbol.number``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Size: TypeAlias = "int | Sym"
Monomial: TypeAlias = tuple[int, ...]  # sorted indices into `Algebra.atoms`; () is the constant
Terms: TypeAlias = dict[Monomial, int]

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}
LONG = 128  # the length from which a size is written and computed step by step
_PROOF_DEPTH = 2  # how many facts one proof may use


class UndecidedError(Exception):
    """The answer depends on the values of symbols."""


class Symbol:
    """An unbacked symbol is a dimension of an op's result, and has no value until that op runs.

    A size-oblivious symbol is a dimension that may be 0 or 1. A symbol's hint is at least 2.
    """

    __slots__ = ("captured", "hint", "is_dimension", "is_unbacked", "least", "name", "number")

    def __init__(self, number: int, value: int, least: int, name: str, is_unbacked: bool) -> None:
        self.number, self.captured, self.name, self.is_unbacked = number, value, name, is_unbacked
        self.hint = max(value, 2)
        self.least: float = least
        self.is_dimension = False

    @property
    def is_oblivious(self) -> bool:
        return self.is_dimension and self.least < 2


class Derived:
    """The floor quotient, minimum or maximum of two sizes. This and a Symbol are the *atoms*."""

    __slots__ = ("captured", "function", "hint", "is_opaque", "least", "operands")

    def __init__(self, function: str, operands: tuple[Size, Size], least: float) -> None:
        self.function, self.operands, self.least = function, operands, least
        self.is_opaque = False  # if so, it is treated as a symbol, and never simplified
        self.hint: int = _FUNCTIONS[function](*map(hint, operands))
        self.captured: int = _FUNCTIONS[function](*map(captured, operands))


class Algebra:
    """The symbols of one capture, the sizes made of them, and what is known of those."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.atoms: list[Symbol | Derived] = []
        self.facts: list[Sym] = []  # each is at least 0
        self.results: dict[Any, Size] = {}
        self.proven: set[Sym] = set()
        self._interned: dict[frozenset[tuple[Monomial, int]], Sym] = {}

    def symbol(self, value: int, least: int, name: str, is_unbacked: bool = False) -> Sym:
        self.symbols.append(Symbol(len(self.symbols), value, least, name, is_unbacked))
        return self._add(self.symbols[-1])

    def derived(self, function: str, operands: tuple[Size, Size], least: float) -> Size:
        if (function, operands) not in self.results:
            self.results[function, operands] = self._add(Derived(function, operands, least))
        return self.results[function, operands]

    def polynomial(self, terms: Terms) -> Size:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._interned:
            self._interned[key] = Sym(self, dict(sorted(terms.items(), reverse=True)))
        return self._interned[key]

    def atom(self, place: int) -> Sym:
        size = self.polynomial({(place,): 1})
        assert isinstance(size, Sym)
        return size

    def _add(self, atom: Symbol | Derived) -> Sym:
        self.atoms.append(atom)
        return self.atom(len(self.atoms) - 1)


class Sym:
    __slots__ = ("algebra", "captured", "hint", "length", "symbols", "terms")

    def __init__(self, algebra: Algebra, terms: Terms) -> None:
        self.algebra, self.terms = algebra, terms
        atoms = algebra.atoms
        hinted = sum(k * math.prod([atoms[i].hint for i in m]) for m, k in terms.items())
        self.captured = sum(k * math.prod([atoms[i].captured for i in m]) for m, k in terms.items())
        self.hint = max(hinted, self.captured)  # A larger symbol must not make a size look empty.
        self.symbols: set[Symbol] = set()
        self.length = len(terms)  # of the expression as a tree, with no sharing
        for atom in (atoms[i] for monomial in terms for i in monomial):
            self.length += 1
            if isinstance(atom, Symbol):
                self.symbols.add(atom)
            else:
                for operand in atom.operands:
                    if isinstance(operand, Sym):
                        self.symbols |= operand.symbols
                        self.length += operand.length

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the size is just that."""
        atom = bare_atom(self)
        return atom if isinstance(atom, Symbol) else None

    @property
    def is_unbacked(self) -> bool:
        return any(symbol.is_unbacked for symbol in self.symbols)

    def __add__(self, other: Size) -> Size:
        return self._combined(_sum, other)

    def __mul__(self, other: Size) -> Size:
        return self._combined(_product, other)

    def _combined(self, combine: Callable[[Terms, Terms], Terms], other: Size) -> Size:
        if not isinstance(other, (int, Sym)):
            return NotImplemented
        results, key = self.algebra.results, (combine, self, other)
        if key not in results:
            results[key] = self.algebra.polynomial(combine(self.terms, terms_of(other)))
        return results[key]

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_quotient(self.algebra, self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_quotient(self.algebra, other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __ge__(self, other: Size) -> bool:
        difference = self - other
        if proves(difference):
            return True
        if proves(-difference - 1):
            return False
        raise UndecidedError(f"{self} >= {other}")

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __le__(self, other: Size) -> bool:
        return not self >= other + 1

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __abs__(self) -> Size:
        return largest(self, -self)

    def __bool__(self) -> bool:
        if proves(self - 1) or proves(-self - 1):
            return True
        raise UndecidedError(f"{self} != 0")

    def __repr__(self) -> str:
        return text_of(self, lambda symbol: f"{'u' if symbol.is_unbacked else 's'}{symbol.number}")


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else {(): size}


def bare_atom(size: Size) -> Symbol | Derived | None:
    """Return the atom that the size consists of, with no factor and no other term."""
    if not isinstance(size, Sym):
        return None
    (monomial, factor), *others = size.terms.items()
    return size.algebra.atoms[monomial[0]] if not others and factor == len(monomial) == 1 else None


def hint(size: Size) -> int:
    """A typical value. It may guide a choice, but nothing may rely on it."""
    return size.hint if isinstance(size, Sym) else size


def captured(size: Size) -> int:
    """The value in the recorded call. It is the hint, unless a symbol was 0 or 1."""
    return size.captured if isinstance(size, Sym) else size


def may_be_small(size: Size) -> bool:
    """Whether the size has a size-oblivious symbol."""
    return isinstance(size, Sym) and any(symbol.is_oblivious for symbol in size.symbols)


def _sum(first: Terms, second: Terms) -> Terms:
    return first | {monomial: first.get(monomial, 0) + k for monomial, k in second.items()}


def _product(first: Terms, second: Terms) -> Terms:
    terms: Terms = {}
    for one, j in first.items():
        for other, k in second.items():
            monomial = tuple(sorted(one + other))
            terms[monomial] = terms.get(monomial, 0) + j * k
    return terms


# Division


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in part:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _leading(terms: Terms) -> tuple[Monomial, int]:
    return max(terms.items(), key=lambda term: (len(term[0]), term[0][::-1]))


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Divide as polynomials, and return None if there is a remainder."""
    if not isinstance(divisor, Sym):
        if divisor == 0 or any(k % divisor for k in terms_of(dividend).values()):
            return None
        if not isinstance(dividend, Sym):
            return dividend // divisor
        return dividend.algebra.polynomial({m: k // divisor for m, k in dividend.terms.items()})
    quotient: Size = 0
    lead, lead_factor = _leading(divisor.terms)
    while dividend != 0:
        monomial, factor = _leading(terms_of(dividend))
        rest = _without(monomial, lead)
        if rest is None or factor % lead_factor:
            return None
        term = divisor.algebra.polynomial({rest: factor // lead_factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_quotient(algebra: Algebra, dividend: Size, divisor: Size) -> Size:
    """A symbolic divisor must never be 0."""
    quotient = exact_quotient(dividend, divisor)
    if quotient is not None:
        return quotient
    if captured(divisor) < 0:
        return -dividend // -divisor
    if proves(dividend) and proves(divisor - dividend - 1):
        return 0
    if isinstance(divisor, Sym):
        least = 0 if proves(dividend) and proves(divisor) else -math.inf
        return algebra.derived("//", (dividend, divisor), least)

    terms = terms_of(dividend)
    whole = algebra.polynomial(
        {m: k // divisor for m, k in terms.items() if not (m and k % divisor)}
    )
    rest = dividend - whole * divisor
    if not isinstance(rest, Sym):
        return whole
    constant = rest.terms.get((), 0)
    common = math.gcd(divisor, *[k for monomial, k in rest.terms.items() if monomial])
    if common > 1:
        return whole + ((rest - constant) // common + constant // common) // (divisor // common)
    inner = bare_atom(rest - constant)
    if isinstance(inner, Derived) and inner.function == "//" and not inner.is_opaque:
        top, bottom = inner.operands
        if not isinstance(bottom, Sym):
            return whole + (top + constant * bottom) // (bottom * divisor)
    bound = lower_bound(rest)
    least = bound if math.isinf(bound) else bound // divisor
    return whole + algebra.derived("//", (rest, divisor), least)


# Order


def largest(first: Size, second: Size) -> Size:
    return _extreme("max", first, second)


def smallest(first: Size, second: Size) -> Size:
    return _extreme("min", first, second)


def _extreme(function: str, first: Size, second: Size) -> Size:
    for high, low in ((first, second), (second, first)):
        if proves(high - low):
            return high if function == "max" else low
    one, other = sorted((first, second), key=lambda size: list(terms_of(size).items())[::-1])
    sym = one if isinstance(one, Sym) else other
    assert isinstance(sym, Sym)
    least = (max if function == "max" else min)(lower_bound(one), lower_bound(other))
    return sym.algebra.derived(function, (one, other), least)


def lower_bound(size: Size, oblivious: int = 0) -> float:
    """Bound the size from below, using only the least value of each atom.

    Size-oblivious symbols are taken to be at least ``oblivious``.
    """
    if not isinstance(size, Sym):
        return size
    # Write each atom as least + x, with x >= 0. The constant is a bound if no term is negative.
    atoms, shifted = size.algebra.atoms, Terms()
    for monomial, factor in size.terms.items():
        term: Terms = {(): factor}
        for place in monomial:
            atom = atoms[place]
            is_oblivious = isinstance(atom, Symbol) and atom.is_oblivious
            least = max(atom.least, oblivious) if is_oblivious else atom.least
            if math.isinf(least):
                return -math.inf
            term = _product(term, {(place,): 1, (): int(least)})
        shifted = _sum(shifted, term)
    return shifted.get((), 0) if all(k >= 0 for m, k in shifted.items() if m) else -math.inf


def proves(size: Size, depth: int = _PROOF_DEPTH) -> bool:
    """Whether the size is certainly at least 0."""
    if not isinstance(size, Sym):
        return size >= 0
    algebra = size.algebra
    if size.captured < 0 or size in algebra.proven:
        return size.captured >= 0
    holds = lower_bound(size) >= 0 or (
        depth > 0 and any(proves(rest, depth - 1) for rest in _minus_facts(size))
    )
    if holds:
        algebra.proven.add(size)
    return holds


def _minus_facts(size: Sym) -> list[Size]:
    """Subtract from the size each non-negative multiple of a fact that cancels one of its terms."""
    algebra, rests = size.algebra, []
    for fact in algebra.facts:
        for lead, lead_factor in fact.terms.items() if fact.symbols <= size.symbols else ():
            for monomial, factor in size.terms.items() if lead else ():
                rest = _without(monomial, lead)
                if rest is not None and factor % lead_factor == 0:
                    multiple = algebra.polynomial({rest: factor // lead_factor})
                    if lower_bound(multiple) >= 0:
                        rests.append(size - multiple * fact)
    return list(dict.fromkeys(rests))


# Values


def atoms_of(size: Sym) -> list[int]:
    """List the indices of all the atoms in a size, each after those in its operands."""
    places: set[int] = set()
    pending: list[Size] = [size]
    while pending:
        found = {place for monomial in terms_of(pending.pop()) for place in monomial} - places
        places |= found
        for atom in map(size.algebra.atoms.__getitem__, found):
            pending += atom.operands if isinstance(atom, Derived) else ()
    return sorted(places)


def text_of(size: Size, name: Callable[[Symbol], str]) -> str:
    """Write the size as a Python expression. A long one binds its subexpressions to names."""
    if not isinstance(size, Sym):
        return str(size)
    texts: dict[int, str] = {}
    steps = []
    for place in atoms_of(size):
        atom = size.algebra.atoms[place]
        if isinstance(atom, Symbol):
            texts[place] = name(atom)
            continue
        first, second = (_polynomial_text(operand, texts) for operand in atom.operands)
        if atom.function == "//":
            first, second = (f"({x})" if " " in x or "*" in x else x for x in (first, second))
            texts[place] = f"({first}//{second})"
        else:
            texts[place] = f"{atom.function}({first}, {second})"
        if size.length >= LONG:
            steps.append(f"_part{place} := {texts[place]}")
            texts[place] = f"_part{place}"
    text = _polynomial_text(size, texts)
    return f"({', '.join(steps)}, {text})[-1]" if steps else text


def _polynomial_text(size: Size, texts: dict[int, str]) -> str:
    text = ""
    for monomial, factor in terms_of(size).items():
        parts = [texts[place] for place in monomial]
        parts[:0] = [str(abs(factor))] if abs(factor) != 1 or not parts else []
        text += f" {'-' if factor < 0 else '+'} {'*'.join(parts)}"
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def source_of(size: Size) -> str:
    """Write an expression that computes the size from the list ``sizes``."""
    return text_of(size, lambda symbol: f"sizes[{symbol.number}]")


def value_of(size: Size, sizes: Sequence[int], known: dict[int, int] | None = None) -> int:
    """``known`` caches the values of derived atoms, by index."""
    if not isinstance(size, Sym):
        return size
    atoms, total = size.algebra.atoms, 0
    if known is None:
        known = {}
        for place in atoms_of(size) if size.length >= LONG else ():
            value_of(size.algebra.atom(place), sizes, known)
    for monomial, term in size.terms.items():
        for place in monomial:
            atom = atoms[place]
            if isinstance(atom, Symbol):
                term *= sizes[atom.number]
                continue
            if place not in known:
                operands = [value_of(operand, sizes, known) for operand in atom.operands]
                known[place] = _FUNCTIONS[atom.function](*operands)
            term *= known[place]
        total += term
    return total
