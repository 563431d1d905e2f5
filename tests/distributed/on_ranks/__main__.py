"""usage: on_ranks folder module ...   Runs the modules' checks, each with a folder of its own."""

import importlib
import inspect
import sys
from pathlib import Path

from common import RANK

from tests.support import guards

guards.guard_allocations()

for module in sys.argv[2:]:
    name, _, only = module.partition(".")
    for title, check in vars(importlib.import_module(name)).items():
        if title == only or (not only and title.startswith("check_")):
            check(*[Path(sys.argv[1], title)] * len(inspect.signature(check).parameters))
            if RANK == 0:
                print(f"passed {name}.{title}", flush=True)
