"""Sizes that are known only at run time.

A `Size` stands in for an `int` while a function is traced or a kernel is planned, and is annotated
as one. Arithmetic on it builds an expression. A comparison answers from an example and records a
*guard*, so whatever was built holds for all sizes that pass the same guards.

Expressions are kept as polynomials over *atoms*: inputs, and the results of operations such as
`//` and `minimum`. So strides and reshapes cancel exactly, and a constant stays an `int`.

A `Size` has no `__index__`, `__float__` or `__hash__`: code that needs a real integer calls `pin`.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

#: No value in a size program may be further from 0, so that no sum of two can overflow.
LIMIT = 1 << 60
#: A product with more terms than this is not multiplied out.
_MOST_TERMS = 16

#: The numbers of some atoms, in order. The empty one is that of the constant term.
Monomial: TypeAlias = tuple[int, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Leak(TypeError):
    """A `Size` has reached code that would treat its example as the only value."""


class Atom(NamedTuple):
    #: One of `OPERATIONS`; or else input, or counter for the turn of a loop.
    operation: str
    a: Any
    b: Any
    example: int
    #: How many sizes must have been read from arrays before it is known.
    stage: int


class Guard:
    """What is assumed of one expression."""

    __slots__ = ("excluded", "high", "low", "size")

    def __init__(self, size: Size) -> None:
        self.size, self.excluded = size, set[int]()
        self.low: float = -math.inf
        self.high: float = math.inf

    @property
    def holes(self) -> list[int]:
        return sorted(value for value in self.excluded if self.low <= value <= self.high)


class Scope:
    """The atoms and guards of one trace or plan."""

    def __init__(self, is_open: bool = False) -> None:
        #: Its sizes are expected never to repeat, so no kernel should be specialised on them.
        self.is_open = is_open
        self.atoms: list[Atom] = []
        #: The numbers of the atoms that a run is given.
        self.inputs: list[int] = []
        self.guards: dict[Terms, Guard] = {}
        #: Nothing more can be assumed, as the guards have been compiled.
        self.is_closed = False
        self._known: dict[Any, Size] = {}

    def _new(self, atom: Atom) -> Any:
        self.atoms.append(atom)
        return self.size_of(len(self.atoms) - 1)

    def size_of(self, atom: int) -> Size:
        return Size(self, (((atom,), 1),), self.atoms[atom].example)

    def input(self, example: int, stage: int = 0) -> int:
        self.inputs.append(len(self.atoms))
        size: int = self._new(Atom("input", 0, 0, example, stage))
        return size

    def counter(self) -> int:
        """The turn of a loop. It differs within one run, so it cannot be compared."""
        size: int = self._new(Atom("counter", 0, 0, 0, LIMIT))
        return size

    def _atom(self, operation: str, a: Any, b: Any) -> Any:
        key = operation, terms_of(a), terms_of(b)
        if key not in self._known:
            value = OPERATIONS[operation](example_of(a), example_of(b))
            self._known[key] = self._new(Atom(operation, a, b, value, max(map(stage_of, (a, b)))))
        return self._known[key]

    def _guard(self, size: Size) -> tuple[Guard, int, int]:
        """The guard on `core`, with the `scale` and `shift` in `size = scale * core + shift`."""
        if self.is_closed or stage_of(size) == LIMIT:
            raise Leak("this size has no one value to compare")
        shift, varying = size.split()
        scale = math.gcd(*[factor for _, factor in varying]) * (1 if varying[0][1] > 0 else -1)
        core = tuple([(monomial, factor // scale) for monomial, factor in varying])
        if core not in self.guards:
            self.guards[core] = Guard(Size(self, core, (size.example - shift) // scale))
        return self.guards[core], scale, shift

    def values(self, inputs: Sequence[int]) -> list[int]:
        """Those of all atoms. The inputs may be the sizes of another scope."""
        given, values = iter(inputs), list[int]()
        for operation, a, b, *_ in self.atoms:
            if operation in OPERATIONS:
                values.append(OPERATIONS[operation](value_of(a, values), value_of(b, values)))
            else:
                values.append(next(given) if operation == "input" else 0)
        return values

    def accepts(self, inputs: Sequence[int]) -> bool:
        """Whether the guards hold. A size program decides the same, far sooner."""
        try:
            values = self.values(inputs)
        except (ArithmeticError, ValueError, MemoryError):
            return False
        found = [(guard, value_of(guard.size, values)) for guard in self.guards.values()]
        return all(g.low <= value <= g.high and value not in g.excluded for g, value in found)


class Size:
    __slots__ = ("example", "scope", "terms")
    __hash__ = None  # type: ignore[assignment]
    #: NumPy's scalars then leave the arithmetic to this class.
    __array_ufunc__ = None

    def __init__(self, scope: Scope, terms: Terms, example: int) -> None:
        self.scope, self.terms, self.example = scope, terms, example

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, spec: str) -> str:
        return format(self.example, spec)

    @property
    def atom(self) -> int:
        """The number of the atom that it is."""
        return self.terms[0][0][0]

    def split(self) -> tuple[int, Terms]:
        """The constant term, and the others."""
        monomial, factor = self.terms[0]
        return (0, self.terms) if monomial else (factor, self.terms[1:])

    def _operand(self, other: Any) -> Any:
        if type(other) is int:
            return other
        if type(other) is not Size:
            return int(other) if isinstance(other, Integral) else None
        if other.scope is not self.scope:
            raise Leak("these sizes belong to different traces")
        return other

    def _of(self, terms: Mapping[Monomial, int], example: int) -> Any:
        kept = tuple(sorted([term for term in terms.items() if term[1]]))
        return Size(self.scope, kept, example) if kept and kept[-1][0] else example

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if (other := self._operand(other)) is None:
            return NotImplemented
        total = dict(self.terms)
        for monomial, factor in terms_of(other):
            total[monomial] = total.get(monomial, 0) + factor
        return self._of(total, self.example + example_of(other))

    def __mul__(self, other: Any) -> Any:
        if (other := self._operand(other)) is None:
            return NotImplemented
        if type(other) is int:
            terms = tuple([(monomial, factor * other) for monomial, factor in self.terms])
            return other and Size(self.scope, terms, self.example * other)
        if len(self.terms) * len(other.terms) > _MOST_TERMS:
            return self.scope._atom("multiply", self, other)
        return self._of(_product(self.terms, other.terms), self.example * other.example)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return NotImplemented if (other := self._operand(other)) is None else self + -other

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def __floordiv__(self, other: Any) -> Any:
        if (other := self._operand(other)) is None:
            return NotImplemented
        if type(other) is Size:
            return other.__rfloordiv__(self)
        example = self.example // other
        if other < 0:
            return -self // -other
        shift, varying = self.split()
        whole = {monomial: factor // other for monomial, factor in varying if not factor % other}
        if len(whole) == len(varying):
            return self._of({**whole, (): shift // other}, example)
        rest = {monomial: factor for monomial, factor in varying if factor % other}
        common = math.gcd(other, *rest.values())
        rest = {monomial: factor // common for monomial, factor in rest.items()}
        rest[()] = shift % other // common
        examples = [atom.example for atom in self.scope.atoms]
        part = self._of(rest, _total(rest.items(), examples))
        part = self.scope._atom("divide", part, other // common)
        return self._of({**whole, (): shift // other}, example - part.example) + part

    def __rfloordiv__(self, other: Any) -> Any:
        if (other := self._operand(other)) is None:
            return NotImplemented
        example = example_of(other) // self.example
        if (quotient := _exact_quotient(terms_of(other), self.terms)) is not None and self:
            return self._of(quotient, example)
        return self.scope._atom("divide", other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * operator.index(exponent)) if exponent >= 0 else NotImplemented

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count)

    def __rlshift__(self, other: Any) -> Any:
        return other * self.scope._atom("shift", 1, self)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count)

    def __and__(self, mask: Any) -> Any:
        """For a mask that keeps or clears some of the lowest bits."""
        step = mask + 1 if mask >= 0 else -mask
        if type(step) is not int or step & (step - 1):
            return NotImplemented
        return self % step if mask >= 0 else self // step * step

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def bit_length(self) -> Any:
        return self.scope._atom("bit_length", self, 0)

    # Comparisons

    def _is_at_least_0(self) -> bool:
        guard, scale, shift = self.scope._guard(self)
        # With a positive scale, this is the first value of the core for which it holds.
        edge = -(shift // scale) if scale > 0 else shift // -scale + 1
        if guard.size.example >= edge:
            guard.low = max(guard.low, edge)
        else:
            guard.high = min(guard.high, edge - 1)
        return self.example >= 0

    def __bool__(self) -> bool:
        guard, scale, shift = self.scope._guard(self)
        if not self.example:
            guard.low = guard.high = guard.size.example
        elif not shift % scale:
            guard.excluded.add(-shift // scale)
        return bool(self.example)

    def __ge__(self, other: Any) -> bool:
        if isinstance(other, float):
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        difference = self - other
        return difference._is_at_least_0() if type(difference) is Size else bool(difference >= 0)

    def __le__(self, other: Any) -> bool:
        return bool(-self >= -other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return other.is_integer() and self == int(other)
        return NotImplemented if self._operand(other) is None else not self - other


def _product(a: Iterable[tuple[Monomial, int]], b: Terms) -> dict[Monomial, int]:
    found: dict[Monomial, int] = {}
    for ours, factor in a:
        for theirs, other in b:
            monomial = tuple(sorted(ours + theirs))
            found[monomial] = found.get(monomial, 0) + factor * other
    return found


def _exact_quotient(a: Terms, b: Terms) -> dict[Monomial, int] | None:
    def leading(terms: Iterable[tuple[Monomial, int]]) -> tuple[Monomial, int]:
        return max(terms, key=lambda term: (len(term[0]), term[0]))

    rest, quotient, (atoms, divisor) = {m: n for m, n in a if n}, dict[Monomial, int](), leading(b)
    while rest:
        monomial, factor = leading(rest.items())
        if factor % divisor or Counter(atoms) - Counter(monomial):
            return None
        part = tuple(sorted((Counter(monomial) - Counter(atoms)).elements()))
        quotient[part] = factor // divisor
        for each, amount in _product([(part, quotient[part])], b).items():
            rest[each] = rest.get(each, 0) - amount
        rest = {monomial: factor for monomial, factor in rest.items() if factor}
    return quotient


def _total(terms: Iterable[tuple[Monomial, int]], atoms: Any) -> Any:
    return sum([factor * math.prod([atoms[n] for n in monomial]) for monomial, factor in terms])


def terms_of(size: Any) -> Terms:
    """A key that is the same for the same expression, and asks nothing of its value."""
    return size.terms if type(size) is Size else (((), size),)


def example_of(size: Any) -> int:
    """With no guard, so only for what does not change a result: an order of trying, a message."""
    value: int = size.example if type(size) is Size else size
    return value


def value_of(size: Any, atoms: Sequence[int] | Mapping[int, int]) -> int:
    """With other values in place of its atoms. They may be sizes too."""
    value: int = _total(size.terms, atoms) if type(size) is Size else size
    return value


def stage_of(size: Any) -> int:
    if type(size) is not Size:
        return 0
    return max([size.scope.atoms[n].stage for monomial, _ in size.terms for n in monomial])


def varies(size: Any) -> bool:
    return type(size) is Size


def is_open(size: Any) -> bool:
    """Whether a kernel that serves any value is wanted, if it gives the same bits."""
    return type(size) is Size and size.scope.is_open


def is_same(a: Any, b: Any) -> bool:
    """Equal at all sizes. It adds no guard."""
    return terms_of(a) == terms_of(b)


def pin(size: int) -> int:
    """A real integer, with the guard that the size always has this value."""
    example = example_of(size)
    bool(size - example)
    return example


def _extreme(operation: str, a: Any, b: Any) -> Any:
    choose, difference = min if operation == "minimum" else max, a - b
    if type(difference) is not Size:
        return a if choose(difference, 0) == difference else b
    if max(abs(example_of(a)), abs(example_of(b))) >= LIMIT:
        return choose(a, b)
    return difference.scope._atom(operation, a, b)


def minimum(*sizes: Any) -> int:
    """As `min`, which would add a guard."""
    found: int = (
        reduce(partial(_extreme, "minimum"), sizes) if Size in map(type, sizes) else min(sizes)
    )
    return found


def maximum(*sizes: Any) -> int:
    """As `max`, which would add a guard."""
    found: int = (
        reduce(partial(_extreme, "maximum"), sizes) if Size in map(type, sizes) else max(sizes)
    )
    return found


def exceeds(a: int, b: int) -> int:
    """1 if `a > b` and otherwise 0, with no guard."""
    return minimum(maximum(a - b, 0), 1)


def all_positive(*sizes: int) -> bool:
    """With one guard, where `and` would make a variant for each size that can be the first not."""
    if not all(size > 0 for size in sizes if not varies(size)):
        return False
    return minimum(*[*filter(varies, sizes)] or [1]) > 0


def isqrt(size: Any) -> int:
    root: int = size.scope._atom("isqrt", size, 0) if type(size) is Size else math.isqrt(size)
    return root


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "minimum": minimum,
    "maximum": maximum,
    "bit_length": lambda a, _: a.bit_length(),
    "isqrt": lambda a, _: isqrt(a),
    "shift": operator.lshift,
}
