"""usage: python -m demitasse.caffe2 script.py [argument ...]
       python -m demitasse.caffe2 -m module [argument ...]

Runs a Caffe2 program unchanged."""

from __future__ import annotations

import sys

from demitasse.caffe2 import install
from demitasse.runtime.programs import run_program

if __name__ == "__main__":
    sys.exit(run_program(sys.argv[1:], install, __doc__))
