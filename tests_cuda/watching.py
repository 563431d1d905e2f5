"""Makes Triton's interpreter as strict as a GPU, and notes each launch for compiling."""

import numpy as np
import torch
from triton.runtime import interpreter

from demitasse.cuda import execution, launches, runner, sightings
from demitasse.cuda.presence import IS_INTERPRETED, device


def tensors_in(value):
    if isinstance(value, tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def described(value):
    """Arguments with each tensor as all that the compiler sees of it."""
    if isinstance(value, tuple):
        parts = map(described, value)
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    if isinstance(value, torch.Tensor):
        return {"dtype": value.dtype, "address": value.data_ptr() % 16}
    return value


class Accesses:
    """Those of one launch. The interpreter runs programs in turn, but a GPU runs them at once."""

    def __init__(self, tensors):
        self.extents = [
            (
                x.data_ptr(),
                x.data_ptr() + x.itemsize * (1 + np.dot(np.array(x.shape) - 1, x.stride())),
            )
            for x in tensors
            if x.numel()
        ]
        self.reads, self.writes = [], []

    def note(self, pointers, mask, accesses):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses, mask = np.broadcast_arrays(pointers.data, mask.data)
        addresses = addresses[mask.astype(bool)].astype(np.int64)
        inside = np.zeros(addresses.shape, bool)
        for start, stop in self.extents:
            inside |= (addresses >= start) & (addresses + size <= stop)
        assert inside.all(), "a kernel reaches outside its arrays"
        assert not (addresses % size).any(), "an access is not aligned"
        distinct = np.unique(addresses)
        assert accesses is self.reads or distinct.size == addresses.size, "lanes write one element"
        accesses.append((distinct, interpreter.interpreter_builder.grid_idx[0]))

    def check_races(self):
        if not (written := [each for each in self.writes if each[0].size]):
            return
        addresses = np.concatenate([each for each, _ in written])
        owners = np.concatenate([np.full(each.size, program) for each, program in written])
        order = np.argsort(addresses)
        addresses, owners = addresses[order], owners[order]
        for each, program in self.reads + self.writes:
            found = np.minimum(np.searchsorted(addresses, each), addresses.size - 1)
            assert (owners[found][addresses[found] == each] == program).all(), "programs race"


def install(monkeypatch):
    """Gives the list of launches, which grows as they are made."""
    launched, current, builder = [], [], interpreter.InterpreterBuilder
    patch, patched = interpreter._patch_lang, {}
    start, load, store = launches._start, builder.create_masked_load, builder.create_masked_store

    def watched_start(kernel, programs, arguments):
        launched.append((kernel.fn.__module__, kernel.fn.__name__, described(arguments)))
        current[:] = [Accesses(tensors_in(arguments))]
        patched.clear()
        start(kernel, programs, arguments)
        current[0].check_races()

    def patch_once(function):
        """It would patch the same modules again at every call within a kernel, which is slow."""
        if (module := function.__module__.startswith("triton")) not in patched:
            patched[module] = patch(function)
        return patched[module]

    def watched_load(self, pointers, mask, other, *more, **options):
        current[0].note(pointers, mask, current[0].reads)
        result = load(self, pointers, mask, other, *more, **options)
        # It gives zeros where a GPU gives anything. For one element, it takes a 0 for None.
        if other is None and result.data.size > 1:
            junk = np.full(result.data.nbytes, 0xFF, np.uint8).view(result.data.dtype)
            result.data[...] = np.where(mask.data, result.data, junk.reshape(result.data.shape))
        return result

    def watched_store(self, pointers, value, mask, *more, **options):
        current[0].note(pointers, mask, current[0].writes)
        return store(self, pointers, value, mask, *more, **options)

    def placed(form):
        def run(*arguments):
            with torch.device("meta"):  # So a tensor that is made on no device has no values.
                return form(*arguments)

        return run

    # What was recorded holds the tiles and the launches of earlier tests.
    runner.compiler_for(device(0)).cache.clear()
    sightings.forget_all()
    sightings.alarm_of(device(0)).tensor.zero_()
    monkeypatch.setattr(launches, "prepared", launches.Uncompiled)
    monkeypatch.setattr(launches, "_start", watched_start)
    if IS_INTERPRETED:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(builder, "create_masked_load", watched_load)
        monkeypatch.setattr(builder, "create_masked_store", watched_store)
        for kind, form in execution.LOWERINGS.items():
            monkeypatch.setitem(execution.LOWERINGS, kind, placed(form))
    return launched
