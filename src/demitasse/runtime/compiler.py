"""`Compiler`: runs a function of values on arrays, tracing it only for sizes unlike any before.

The first call of a kind is traced with plain integers. A size or a number that then differs is
traced as a `Size` or a `Number`, so that one executable serves all values that pass its guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from demitasse import passes
from demitasse.errors import BadValue
from demitasse.ir.constants import Store
from demitasse.ir.containers import PackedTable
from demitasse.ir.graph import Evaluates
from demitasse.ir.interpreter import using
from demitasse.ir.nodes import GuardFailure
from demitasse.ir.numbers import Number, pinned
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value
from demitasse.jit import llvm
from demitasse.jit.sizes import LIMIT, Scope, Size, example_of, pin
from demitasse.runtime.cache import GuardedCache, Variants, counters
from demitasse.runtime.executable import Executable
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions

#: Takes a value for each array, the sizes and the numbers. It gives a value, a size, or tuples,
#: lists and dicts of those. Anything else among its results is handed back as it is.
Define: TypeAlias = Callable[[list[Any], list[int], list[Any]], Any]


class Compiled(NamedTuple):
    executable: Executable
    #: Puts the results of a run together as the function gave them.
    assemble: Callable[[list[Any]], Any]


class Compiler:
    """It may be called from several threads at once."""

    def __init__(
        self,
        evaluator: Evaluates,
        options: BuildOptions | None = None,
        most_keys: int = 1024,
        most_variants: int = 32,
        store: Store | None = None,
    ) -> None:
        self._evaluator, self._options = evaluator, options or BuildOptions()
        self.cache: GuardedCache[Compiled] = GuardedCache(most_keys, most_variants)
        #: A model's executables share their constants.
        self._store = store or (Store() if self._options.is_model else None)

    def call(self, key: Any, request: Request, define: Define) -> Any:
        """Functions of equal keys must trace alike. With a key of None, nothing is kept."""
        tried: Sequence[Compiled] = ()
        if (variants := self.cache.get((key, *request.kinds))) is not None:
            if found := variants.exact.get(words := (*request.numbers, *request.sizes)):
                try:
                    return found[1](found[0].run(request))
                except GuardFailure:
                    variants.exact.pop(words, None)
            for place, found in enumerate(tried := variants.general):
                try:
                    results = found[0].run(request)
                except GuardFailure:
                    continue
                if place:
                    variants.promote(found)
                return found[1](results)
        return self._miss(key, request, define, partial(_run, request), tried)

    def prepare(self, key: Hashable, request: Request, define: Define) -> Callable[[], Any]:
        """Check, plan and compile a call that reads no values, and give it to be made later."""

        def rehearse(compiled: Compiled) -> Callable[[], Any]:
            compiled.executable.rehearse(request.sizes, request.numbers)
            return partial(_run, request, compiled)

        return self._miss(key, request, define, rehearse, ())  # type: ignore[no-any-return]

    def _miss(
        self,
        key: Hashable,
        request: Request,
        define: Define,
        use: Callable[[Compiled], Any],
        tried: Sequence[Compiled],
    ) -> Any:
        """Use what has been built since those were `tried`, perhaps by another thread, or build."""
        words = *request.numbers, *request.sizes
        variants = Variants[Compiled](1) if key is None else self.cache[(key, *request.kinds)]
        while True:
            # This lock is held across a fork. Under it, threads do not each pack the same weights.
            with llvm.lock:
                known = [x for x in (variants.exact.get(words), *variants.general) if x]
                if not (untried := [x for x in known if x not in tried]):
                    built = self._added(variants, request, define, variants.observe(words))
                    break
            for compiled in untried:
                with suppress(GuardFailure):
                    return use(compiled)
            tried = known
        if built[0].generalises:
            with suppress(GuardFailure):
                return use(built[1])
            with llvm.lock:
                built = self._added(variants, request, define, None)
        tracer, compiled, leaves = built
        with suppress(GuardFailure):
            return use(compiled)
        # A shape hangs on how a value was rounded, or on one that is drawn at random.
        if any(node.in_place for node in tracer.graph.nodes):
            raise BadValue("an argument was changed while the call was reading it")
        return compiled.assemble(
            [tracer.compute(x).copy() if type(x) is Value else example_of(x) for x in leaves]
        )

    def _added(
        self,
        variants: Variants[Compiled],
        request: Request,
        define: Define,
        groups: Sequence[int | None] | None,
    ) -> tuple[Tracer, Compiled, list[Any]]:
        """As `build`, and kept. It is for plain integers if it cannot be for others."""
        built, failure, words = None, None, (*request.numbers, *request.sizes)
        is_plain = variants.is_rigid or any(abs(size) >= LIMIT for size in request.sizes)
        if groups is not None and not is_plain:
            try:
                built = self.build(request, define, groups)
            except Exception as error:  # Plain integers will word it, if it is the caller's fault.
                failure = error
        tracer, compiled, _ = found = built or self.build(request, define)
        if tracer.is_reusable:
            variants.add(compiled, None if built else words)
        if failure is not None and not isinstance(failure, OverflowError):
            variants.is_rigid = True
            counters.leak(failure)
        return found

    def build(
        self,
        request: Request,
        define: Define,
        groups: Sequence[int | None] | None = None,
        apart: bool = False,
    ) -> tuple[Tracer, Compiled, list[Any]]:
        """`groups` is as `Variants.observe` gives it. Also gives what a run's results stand for."""
        counters.traces += 1
        options = self._options._replace(apart=apart)
        tracer = Tracer(self._evaluator, Scope(), self._store)
        tracer.generalises, tracer.fuses = groups is not None, options.backend is None
        with using(tracer):
            result = define(*_arguments(tracer, request, groups))
        graph, sizes = tracer.graph, list[Any]()
        assemble = _flatten(result, graph.outputs, sizes)
        if type(result) in (list, tuple) and all(type(x) is Value for x in result):
            assemble = type(result)
        leaves = [*graph.outputs, *sizes]
        with using(None):
            chosen = passes.FOR_MODELS if options.is_model else passes.FOR_CALLS
            chosen = passes.FOR_PROFILES if apart else options.passes or chosen
            passes.optimize(graph, chosen, inlines=options.backend is None)
            return tracer, Compiled(Executable(graph, sizes, options), assemble), leaves


def _run(request: Request, compiled: Compiled) -> Any:
    return compiled.assemble(compiled.executable.run(request))


def _arguments(
    tracer: Tracer, request: Request, groups: Sequence[int | None] | None
) -> tuple[list[Any], list[int], list[Any]]:
    graph, numbers, sizes = tracer.graph, list(request.numbers), list(request.sizes)
    if groups is not None:
        for place, example in enumerate(request.numbers):
            symbol = Number(operator.itemgetter(place), example, graph.conditions)
            numbers[place] = pinned(symbol) if groups[place] is None else symbol
        for place, group in enumerate(groups[len(numbers) :]):
            size = graph.scope.input(sizes[place])
            leader = place if group is None or group < len(numbers) else group - len(numbers)
            sizes[place] = pin(size) if group is None else size
            if leader != place and size == sizes[leader]:
                sizes[place] = sizes[leader]
    own = len(sizes) - sum(x[1] * (1 + x[2]) for x in request.kinds if x is not None)
    values: list[Value | None] = []
    rest = iter(sizes[own:])
    for number, kind in enumerate(request.kinds):
        if kind is None:
            graph.inputs.append(None)
            values.append(None)
            continue
        dtype, rank, is_strided = kind
        example = partial(_on_host, request.arrays, number)
        values.append(value := tracer.input([next(rest) for _ in range(rank)], dtype, example))
        if is_strided:
            graph.strides[value.slot] = tuple([next(rest) for _ in range(rank)])
    return values, sizes[:own], numbers


def _on_host(arrays: Any, number: int) -> Any:
    array = arrays[number]
    return array.download() if hasattr(array, "download") else array


def _flatten(tree: Any, values: list[Value], sizes: list[Any]) -> Callable[[list[Any]], Any]:
    """Collect the leaves. The function that this gives takes the values' arrays, then the sizes."""
    kind: Any = type(tree)
    if kind is Value:
        values.append(tree)
        return operator.itemgetter(len(values) - 1)
    if kind is Size:
        place = len(sizes)
        sizes.append(tree)
        return lambda leaves: leaves[place - len(sizes)]
    if isinstance(tree, PackedTable):
        packed, packing = _flatten(tree._bytes, values, sizes), tree._packing
        return lambda leaves: kind._of(packed(leaves), packing)
    if not (isinstance(tree, tuple) or kind is list or kind is dict):
        return lambda leaves: tree
    parts = [_flatten(x, values, sizes) for x in (tree.values() if kind is dict else tree)]
    if kind is dict:
        names = list(tree)
        return lambda leaves: {name: x(leaves) for name, x in zip(names, parts, strict=True)}
    make = list if kind is list else partial(tuple.__new__, kind)
    return lambda leaves: make([part(leaves) for part in parts])
