"""usage: python -m demitasse.torch script.py [argument ...]
       python -m demitasse.torch -m module [argument ...]

Runs a PyTorch program unchanged, after demitasse.torch.install()."""

from __future__ import annotations

import sys

from demitasse.runtime.programs import run_program
from demitasse.torch import install

if __name__ == "__main__":
    sys.exit(run_program(sys.argv[1:], install, __doc__))
