"""torch_scatter's functions, with its signatures, broadcasting and edge values.

`import demitasse.torch.scatter as torch_scatter` stands in for `import torch_scatter`.
"""

import sys
from types import ModuleType

from demitasse.torch.scatter import composite as composite
from demitasse.torch.scatter import utils as utils
from demitasse.torch.scatter._composite import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from demitasse.torch.scatter._coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from demitasse.torch.scatter._csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)
from demitasse.torch.scatter._scatter import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)

#: The release of torch_scatter that this stands in for.
__version__ = "2.1.2"
__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


class _Package(ModuleType):
    """Three submodules are named like functions, which an import of them must not replace.

    Under the name `torch_scatter` a submodule is loaded once more, so none of them holds state.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if not (isinstance(value, ModuleType) and name in vars(self)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
