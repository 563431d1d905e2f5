"""A runtime for Caffe2 programs.

After `install()`, or under `python -m demitasse.caffe2 script.py`, `caffe2.python` and
`caffe2.proto` are the modules of this package.
"""

from demitasse.caffe2._importer import install
from demitasse.caffe2.runtime.custom import register_operator

__all__ = ["install", "register_operator"]
