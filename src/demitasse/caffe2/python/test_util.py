"""`caffe2.python.test_util`: a test case with a clean workspace, and random blobs."""

from __future__ import annotations

import tempfile
import unittest
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from demitasse.caffe2.python import workspace
from demitasse.ir.dtypes import NumPyArray


def rand_array(*dims: int) -> NumPyArray:
    """float32 from -0.5 to 0.5, by NumPy's global generator."""
    return np.array(np.random.rand(*dims) - 0.5, np.float32)


def randBlob(name: Any, type: Any, *dims: int, offset: float = 0.0) -> None:
    workspace.FeedBlob(name, np.array(np.random.rand(*dims)).astype(type) + offset)


def randBlobFloat32(name: Any, *dims: int, offset: float = 0.0) -> None:
    randBlob(name, np.float32, *dims, offset=offset)


def randBlobsFloat32(names: Iterable[Any], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlobFloat32(name, *dims, offset=offset)


def numOps(net: Any) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    first, second = (x.decode(encoding) if isinstance(x, bytes) else x for x in (a, b))
    return first == second


class TestCase(unittest.TestCase):
    """Each test starts with the current workspace empty, and has another in `self.ws`."""

    # Names that Python has dropped since these tests were written.
    assertEquals = unittest.TestCase.assertEqual
    assertRaisesRegexp = unittest.TestCase.assertRaisesRegex

    def setUp(self) -> None:
        self.ws = workspace.C.Workspace()
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()

    def make_tempdir(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="caffe2_test.")
        self.addCleanup(folder.cleanup)
        return Path(folder.name)
