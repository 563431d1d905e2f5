"""`caffe2.python.models.seq2seq.seq2seq_model_helper`: a model that also saves plain numbers."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.scopes import CurrentNameScope
from demitasse.caffe2.python.model_helper import ModelHelper
from demitasse.errors import BadValue

__all__ = ["Seq2SeqModelHelper"]

_HINTS = "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit"


class Seq2SeqModelHelper(ModelHelper):
    def __init__(self, init_params: bool = True, **kwargs: Any) -> None:
        defaults = {"order": "NHWC"} | {name: kwargs.pop(name) for name in _HINTS if name in kwargs}
        super().__init__(init_params=init_params, arg_scope=defaults, **kwargs)
        self.non_trainable_params: list[Any] = []

    def AddParam(
        self, name: str, init: Any = None, init_value: Any = None, trainable: bool = True
    ) -> Any:
        """`init` is a filler's name and its arguments. `init_value` is for a single element."""
        if (init is None) == (init_value is None) and (self.init_params or init is not None):
            raise BadValue(f"the parameter {name} needs either init or init_value")
        if self.init_params:
            kind, arguments = init or ("ConstantFill", {"shape": [1], "value": init_value})
            param = getattr(self.param_init_net, kind)([], name, **arguments)
        else:
            param = self.net.AddExternalInput(name)
        (self.params if trainable else self.non_trainable_params).append(param)
        return param

    def GetNonTrainableParams(self, namescope: str | None = None) -> list[Any]:
        """Those within a name scope, by default the current one."""
        scope = (CurrentNameScope() if namescope is None else namescope).rstrip("/")
        return [x for x in self.non_trainable_params if str(x).startswith(scope and f"{scope}/")]

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        return super().GetAllParams(namescope) + self.GetNonTrainableParams(namescope)
