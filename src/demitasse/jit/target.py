"""The CPUs that kernels are generated for, and which of them this process runs on."""

from __future__ import annotations

import os
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from demitasse.errors import BadValue
from demitasse.jit import processor
from demitasse.jit.types import Type


@dataclass(frozen=True)
class Target:
    """All that a kernel may know of the machine.

    A target is a level of an instruction set, not a CPU model, so cached code serves every
    machine of that level and gives the same bits on each.
    """

    name: str
    cpu: str
    vector_bytes: int
    registers: int
    converts_half: bool
    #: The size of the smallest element that a load can mask in hardware, if any.
    smallest_masked: int | None
    features: str = ""
    triple: str = ""
    cache_line: int = 64
    l2_bytes: int = 512 << 10
    #: If one instruction adds the products of four bytes, whether the first factor's are signed.
    #: Sums of integers are exact, so this changes no result.
    dots_bytes: Literal["", "unsigned", "signed"] = ""

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.size

    def masks(self, type: Type) -> bool:
        return self.smallest_masked is not None and type.size >= self.smallest_masked

    @property
    def masks_freely(self) -> bool:
        """A masked load or store costs no more than a whole one."""
        return self.smallest_masked == 1

    @property
    def register_bytes(self) -> int:
        """LLVM splits wider vectors, but aborts if one is given to an intrinsic or to assembly."""
        return {level.cpu: level.vector_bytes for level, _ in _X86_LEVELS}.get(self.cpu, 16)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    def on(self, triple: str) -> Target:
        return replace(self, triple=triple)

    def with_dots(self, features: Set[str]) -> Target:
        """With the dot product of bytes, if a CPU with these features has one for this level."""
        if (feature := DOT_FEATURES.get(self.name)) not in features:
            return self
        listed = ",".join(filter(None, [self.features, f"+{feature}"]))
        return replace(self, features=listed, dots_bytes="signed" if self.is_arm else "unsigned")

    def without_dots(self) -> Target:
        own = f"+{DOT_FEATURES.get(self.name)}"
        others = ",".join(each for each in self.features.split(",") if each != own)
        return replace(self, features=others, dots_bytes="")

    @property
    def has_dots(self) -> bool:
        """LLVM aborts on an instruction whose feature is off."""
        return f"+{DOT_FEATURES.get(self.name)}" in self.features.split(",")


AVX512 = Target("avx512", "x86-64-v4", 64, 32, True, 1, "-prefer-256-bit", l2_bytes=1 << 20)
AVX2 = Target("avx2", "x86-64-v3", 32, 16, True, 4)
BASELINE = Target("baseline", "x86-64", 16, 16, False, None)
#: macOS and Windows keep x18 for themselves.
NEON = Target("neon", "generic", 16, 32, True, None, "+neon,+reserve-x18", l2_bytes=1 << 20)

DOT_FEATURES = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}

_V3 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_LEVELS: list[tuple[Target, set[str]]] = [(AVX512, _V4), (AVX2, _V3), (BASELINE, set())]


def choose(triple: str, features: Set[str], cap: str) -> Target:
    """The best target for a CPU with these features, no higher than the level named `cap`."""
    names = [level.name for level, _ in _X86_LEVELS]
    if cap not in names:
        raise BadValue(f"DEMITASSE_MAX_ISA is {cap!r}, but must be one of {', '.join(names)}")
    if NEON.on(triple).is_arm:
        return NEON.on(triple).with_dots(features)
    if not BASELINE.on(triple).is_x86:
        raise RuntimeError(f"Demitasse runs on x86-64 and 64-bit Arm, but this is {triple}")
    allowed = _X86_LEVELS[names.index(cap) :]
    best = next(level for level, needs in allowed if needs <= features)
    return best.on(triple).with_dots(features)


@cache
def host() -> Target:
    """The target of this process."""
    cap = os.environ.get("DEMITASSE_MAX_ISA", "").strip().lower() or AVX512.name
    return choose(processor.triple(), processor.features(), cap)


def cpu_target() -> str:
    """The instruction set that kernels are generated for: avx512, avx2, baseline or neon."""
    return host().name
