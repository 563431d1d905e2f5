"""What `import torch_scatter` finds after `install()`. It gives way to our package."""

import sys

from demitasse.torch import scatter

if __name__ == "torch_scatter":
    # PyG treats ties and infinities differently if it finds the package, so it must not.
    asking = sys.modules.get("torch_geometric.typing")
    if asking is not None and not hasattr(asking, "WITH_TORCH_SCATTER"):
        raise ImportError("the stand-in for torch_scatter is hidden from PyTorch Geometric")
    sys.modules[__name__] = scatter
