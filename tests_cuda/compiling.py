"""Compiles launches for GPUs that are not here. It is a program, as it cannot interpret too.

python compiling.py launches.pickle 80 > assembly.pickle

Each is then started, as far as the launcher, which checks the values against what was compiled.
"""

import importlib
import pickle
import sys
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget


class Absent:
    """All that compiling and starting ask of a driver."""

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
        load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
        unload_module=lambda module: None,
    )

    def __init__(self, target):
        self.target, self.started = target, 0

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return partial(self._launch, source)

    def _launch(self, source, *given):
        signature = (*source.signature.values(),)
        values, self.started = given[-len(signature) :], self.started + 1
        check_types(signature, values)
        for path, constant in source.constants.items():
            assert reduce(getitem, path, values) == constant
        for path in [path for path, attributes in source.attrs.items() if attributes]:
            value = reduce(getitem, path, values)
            assert (value if type(value) is int else value.data_ptr()) % 16 == 0


def check_types(kind, value):
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            check_types(*pair)
    elif kind != "constexpr":
        assert type(value) is (Pointer if kind[0] == "*" else int)
        assert kind != "i32" or abs(value) < 1 << 31


class Pointer:
    def __init__(self, dtype, address):
        self.dtype, self.data_ptr = dtype, lambda: 4096 + address


def main(file, architecture):
    if is_amd := architecture.startswith("gfx"):
        torch.version.hip = "7.0"
    from demitasse.cuda import launches

    target = ("hip", architecture, 64) if is_amd else ("cuda", int(architecture), 32)
    triton.runtime.driver.set_active(driver := Absent(GPUTarget(*target)))
    found = []
    for module, name, arguments in pickle.loads(Path(file).read_bytes()):
        kernel = getattr(importlib.import_module(module), name)
        arguments = launches.mapped(lambda x: Pointer(**x) if type(x) is dict else x, arguments)
        launches.launch(kernel, 1, *arguments)
        assembly = launches.compiled(kernel, arguments).asm
        text, binary = ("amdgcn", "hsaco") if is_amd else ("ptx", "cubin")
        found.append((name, assembly[text], len(assembly[binary])))
    assert driver.started == len(found)
    sys.stdout.buffer.write(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
