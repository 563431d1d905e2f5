"""Runs a Python of another platform on this checkout: Arm Linux under QEMU, or Windows under Wine.

    python -m tools.emulate FOLDER arm -m demitasse info

The interpreter comes from conda-forge, and its wheels are those that pyproject.toml asks for. Both
are kept in FOLDER, with the compiled kernels. QEMU_CPU names the Arm processor.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

ROOT = Path(__file__).resolve().parents[1]
#: From 3.12, the `platform` module makes a query that aborts Wine 8.
PYTHON = "3.11"
GLIBC = "2.28"
#: What the tests need of pyproject.toml, beside the project's dependencies.
WANTED = ("--group", "emulated", "--extra", "onnx", "--extra", "image", "--extra", "lmdb")
#: Where each program comes from.
SOURCES = {
    "qemu-aarch64": "the system's package qemu-user",
    "wine": "the system's package wine, in 64 bits",
    "micromamba": "the micromamba package of conda-forge or of the system",
}


class Guest(ABC):
    """A platform, and the folder that holds its Python."""

    emulator: ClassVar[str]
    #: Its names for conda and for uv.
    subdir: ClassVar[str]
    triple: ClassVar[str]
    conda_packages: ClassVar[tuple[str, ...]] = ()
    site_packages: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self.folder, self.prefix = folder, folder / "python"

    @abstractmethod
    def prepare(self) -> None:
        """Make a new Python able to start."""

    @abstractmethod
    def run(self, arguments: list[str]) -> int:
        """The exit status of `python ARGUMENTS`."""

    def path(self, path: Path) -> str:
        """As the guest spells it."""
        return str(path)

    def environment(self) -> dict[str, str]:
        ignored = "PYTHONHOME", "PYTHONDONTWRITEBYTECODE"
        return {name: value for name, value in os.environ.items() if name not in ignored} | {
            "PYTHONPATH": self.path(ROOT / "src"),
            "PYTHONNOUSERSITE": "1",
            "PYTHONPYCACHEPREFIX": self.path(self.folder / "bytecode"),
            "DEMITASSE_CACHE_DIR": self.path(self.folder / "kernels"),
        }

    def install(self) -> None:
        """Each step is done again if it was cut short, or if what it asks for has changed."""
        packages = [f"python={PYTHON}", *self.conda_packages]
        stamp, recipe = self.folder / "has-python", f"{packages} in {self.prefix}".encode()
        wheels, project = self.folder / "has-wheels", ROOT / "pyproject.toml"
        if not _holds(stamp, recipe):
            _need("micromamba")
            self.folder.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            wheels.unlink(missing_ok=True)
            if self.prefix.exists():
                shutil.rmtree(self.prefix)
            create = "micromamba create --quiet --yes --no-pyc --override-channels -c conda-forge"
            subprocess.run(
                [*create.split(), "--platform", self.subdir, "--prefix", self.prefix, *packages],
                env=os.environ | {"CONDA_OVERRIDE_GLIBC": GLIBC},
                check=True,
            )
            self.prepare()
            stamp.write_bytes(recipe)
        if not _holds(wheels, recipe := repr(WANTED).encode() + project.read_bytes()):
            # Unlike pip, uv evaluates markers for the platform that it installs for.
            command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-build"]
            command += "--python-platform", self.triple, "--python-version", PYTHON
            command += "--target", str(self.prefix / self.site_packages)
            subprocess.run([*command, "-r", project.name, *WANTED], cwd=ROOT, check=True)
            wheels.write_bytes(recipe)


class Arm(Guest):
    emulator, subdir = "qemu-aarch64", "linux-aarch64"
    triple = f"aarch64-manylinux_{GLIBC.replace('.', '_')}"
    conda_packages = f"sysroot_linux-aarch64={GLIBC}", "libstdcxx"
    site_packages = f"lib/python{PYTHON}/site-packages"

    @property
    def launcher(self) -> Path:
        return self.prefix / "bin/emulated"

    def prepare(self) -> None:
        """QEMU does not follow an `exec`, so `sys.executable` is a script that starts it again."""
        sysroot = self.prefix / "aarch64-conda-linux-gnu/sysroot"
        words = self.emulator, "-L", sysroot, "-0", self.launcher, self.prefix / "bin/python"
        script = f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n'
        self.launcher.write_bytes(os.fsencode(script))
        self.launcher.chmod(0o755)

    def run(self, arguments: list[str]) -> int:
        return subprocess.call([self.launcher, *arguments], env=self.environment())


class Windows(Guest):
    emulator, subdir, triple = "wine", "win-64", "x86_64-pc-windows-msvc"
    site_packages = "Lib/site-packages"

    def path(self, path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    def environment(self) -> dict[str, str]:
        # The first four would open dialogs or change the desktop's menus. NumPy needs more of the
        # C runtime than Wine 8 has, so Microsoft's, which comes with this Python, goes first.
        overrides = "mscoree=;mshtml=;winedbg.exe=;winemenubuilder.exe=;ucrtbase=n,b"
        return (
            {"WINEDEBUG": "-all"}
            | super().environment()
            | {
                "WINEPREFIX": str(self.folder / "wine"),
                "WINEARCH": "win64",
                "WINEDLLOVERRIDES": overrides,
                "WINEPATH": self.path(self.prefix / "Library/bin"),
            }
        )

    def prepare(self) -> None:
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=self.environment(), check=True)

    def run(self, arguments: list[str]) -> int:
        """Its output is relayed, because under Wine 8 Python cannot start if that is a file."""
        with subprocess.Popen(
            ["wine", self.prefix / "python.exe", *arguments],
            env=self.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        ) as process:
            while process.stdout and (chunk := process.stdout.read(1 << 16)):
                sys.stdout.buffer.write(chunk)
                sys.stdout.flush()
        return process.returncode


GUESTS: dict[str, type[Guest]] = {"arm": Arm, "windows": Windows}


def _holds(file: Path, content: bytes) -> bool:
    return file.exists() and file.read_bytes() == content


def _need(program: str) -> None:
    if not shutil.which(program):
        sys.exit(f"{program} is not on the PATH: install {SOURCES[program]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where each platform's environment is kept")
    parser.add_argument("platform", choices=GUESTS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of its Python")
    options = parser.parse_args()
    guest = GUESTS[options.platform](options.folder.resolve() / options.platform)
    _need(guest.emulator)
    try:
        guest.install()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(map(str, error.cmd))} failed with status {error.returncode}")
    return guest.run(options.arguments)


if __name__ == "__main__":
    sys.exit(main())
