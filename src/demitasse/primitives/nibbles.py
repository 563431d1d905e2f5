"""`NibbleProduct`: rows of floats times weights of four bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT32
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.jit.sizes import maximum, pin
from demitasse.jit.types import F32, Type
from demitasse.kernels.cpu import nibbles as kernels
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans import gemm
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.plans.strided import Sizes, Strided, copy, laid_out, merged

#: For more rows, the weights are unpacked once into scratch.
_FEW_ROWS = 16
#: A block is a multiple of so many weights.
BLOCK_UNIT = 16


@dataclass(frozen=True)
class NibbleProduct(Movement):
    """Inputs: `[m, k]`; bytes `[n, blocks, k / blocks / 2]`; scales and zero points `[n, blocks]`.

    The result is `[m, n]` in float32.
    """

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        a, codes, *others = (tuple(x.shape) for x in inputs)
        is_whole = a[1] == 2 * codes[1] * codes[2] and not 2 * codes[2] % BLOCK_UNIT
        if not is_whole or any(shape != codes[:2] for shape in others):
            raise BadValue(f"codes of shape {codes} do not fit the rows, scales or zero points")
        return [Spec([a[0], codes[0]], FLOAT32)]

    def cost(self, inputs: Arrays) -> Cost:
        flops = 2 * inputs[0].shape[0] * inputs[0].shape[1] * inputs[1].shape[0]
        return Cost(flops, bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        sizes = dict(zip("mknbc", (*inputs[0].shape, *inputs[1].shape), strict=True))
        a, out = Strided.of(inputs[0], "mk", sizes), Strided.of(outputs[0], "mn", sizes)
        if 0 in sizes.values():
            copy(plan, sizes, Strided.zeros(plan), out)
            return
        types = inputs[1].buffer.type, F32, inputs[3].buffer.type
        buffers = [
            _row_major(plan, type, sizes, Strided.of(x, labels, sizes), labels).buffer
            for x, type, labels in zip(inputs[1:], types, ("nbc", "nb", "nb"), strict=True)
        ]
        cut = Partition.of(sizes["n"], maximum(TASK_ELEMENTS // sizes["k"], 1) * 4)
        weights = kernels.Weights(cut, sizes["b"], sizes["c"], *buffers)
        lanes = min(plan.target.lanes(F32), pin(sizes["c"]) & -pin(sizes["c"]))
        if sizes["m"] > _FEW_ROWS:
            whole = Strided.scratch(plan, F32, "nk", sizes)
            plan.launch(kernels.unpack, cut.tasks, weights, kernels.Tile(lanes, 1, 1), whole.buffer)
            gemm.plan(plan, F32, sizes, whole, a, out, "m")
            return
        step, sizes = (
            a.stride("k"),
            sizes | {"run": sizes["k"] // (2 * lanes), "side": 2, "l": lanes},
        )
        runs = a.only("m").also({"run": 2 * lanes * step, "side": step, "l": 2 * step})
        rows = laid_out(plan, F32, ["m", "run", "side", "l"], sizes, runs)
        columns = plan.target.registers // 16
        tile = kernels.Tile(lanes, *((1, 4) if sizes["m"] == 1 else (4, columns)))
        plan.launch(
            kernels.multiply_few, cut.tasks, weights, tile, sizes["m"], rows.buffer, out.buffer
        )


def _row_major(plan: Plan, type: Type, sizes: Sizes, x: Strided, labels: str) -> Strided:
    is_ready = x.holds(type) and merged(labels, sizes, x)[1][0] in ([], [type.size])
    return x if is_ready else laid_out(plan, type, labels, sizes, x)
