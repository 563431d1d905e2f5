"""What `import torch_scatter` finds after `install()`. It gives way to our modules."""

import importlib
import pkgutil
import sys

from demitasse.torch import scatter

if __name__ == "torch_scatter":
    # PyG treats ties and infinities differently if it finds the package, so it must not.
    asking = sys.modules.get("torch_geometric.typing")
    if asking is not None and not hasattr(asking, "WITH_TORCH_SCATTER"):
        raise ImportError("the stand-in for torch_scatter is hidden from PyTorch Geometric")
    # All at once: a later import of `torch_scatter.scatter` would replace the function.
    for found in pkgutil.walk_packages(scatter.__path__, f"{scatter.__name__}."):
        alias = found.name.replace(scatter.__name__, __name__, 1)
        sys.modules[alias] = importlib.import_module(found.name)
    sys.modules[__name__] = scatter
