import os
import shutil

import torch


def absence():
    return None if shutil.which(os.environ.get("CXX", "g++")) else "it needs a C++ compiler"


def wrap(model, varies):
    torch.compiler.reset()
    return torch.compile(model, dynamic=varies)
