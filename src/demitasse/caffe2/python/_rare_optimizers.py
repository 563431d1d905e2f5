"""The optimizers that few programs use."""

from __future__ import annotations

from functools import partial
from typing import Any

from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.python._optimizer_base import Optimizer
from demitasse.caffe2.python._optimizers import FtrlOptimizer, SgdOptimizer, refuse, require_dense
from demitasse.caffe2.python.utils import BuildUniqueMutexIter
from demitasse.errors import BadValue


class FP16SgdOptimizer(SgdOptimizer):
    """Momentum and weight decay in one step, on a parameter of either precision."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        weight_decay: float = 1e-4,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs
        )
        self.weight_decay = weight_decay

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        require_dense(self, param_info)
        param, grad, copies = param_info.blob, param_info.grad, param_info.blob_copy or {}
        lr, _ = self._lr(net, param_init_net, param_info, -1)
        is_half = TensorProto.FLOAT in copies
        moment = self._state(param_init_net, param, "_momentum" + "_fp32" * (not is_half))
        (net.FP16MomentumSGDUpdate if is_half else net.FP32MomentumSGDUpdate)(
            [grad, moment, lr, param],
            [grad, moment, param],
            momentum=self.momentum,
            nesterov=self.nesterov,
            weight_decay=self.weight_decay,
        )
        if TensorProto.FLOAT16 in copies:
            net.FloatToHalf(param, copies[TensorProto.FLOAT16])


class GFtrlOptimizer(FtrlOptimizer):
    """FTRL whose `lambda1` removes whole columns."""

    _kind = "GFtrl"

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        require_dense(self, param_info)
        super()._run(net, param_init_net, param_info)


class DecayAdagradOptimizer(Optimizer):
    """A sparse gradient gets plain Adagrad."""

    def __init__(
        self,
        alpha: float = 0.01,
        beta1: float = 0.0,
        beta2: float = 0.999,
        epsilon: float = 0.1,
        weight_decay: float = 0.0,
        ema_options: Any = None,
        bias_correction_first: bool = True,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())
        refuse(ema_options=ema_options)

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, iteration) = param_info.blob, self._lr(net, param_init_net, param_info)
        make, grad = partial(self._state, param_init_net, param), self._gradient(net, param_info)
        if grad[1:]:
            state = [param, make("_squared_sum")]
            net.SparseAdagrad([*state, *grad, lr], state, epsilon=self.epsilon)
            return
        self._aux_params.shared.append(iteration)
        state = [param, make("_first_mo1ment"), make("_second_moment")]  # As Caffe2 spells it.
        names = "beta1", "beta2", "epsilon", "weight_decay", "bias_correction_first"
        settings = {name: getattr(self, name) for name in names}
        net.DecayAdagrad([*state, *grad, lr, iteration], state, **settings)


class YellowFinOptimizer(Optimizer):
    """Momentum that tunes its rate and itself, starting from `alpha` and `mu`. It has no policy."""

    def __init__(
        self,
        alpha: float = 0.1,
        mu: float = 0.0,
        beta: float = 0.999,
        curv_win_width: int = 20,
        zero_debias: bool = True,
        epsilon: float = 1e-6,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())
        if unread := [*["policy"] * (policy != "fixed"), *kwargs]:
            raise BadValue(f"YellowFin tunes its own rate, so it takes no {' or '.join(unread)}")

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        require_dense(self, param_info)
        make = partial(self._state, param_init_net, param_info.blob)
        state = [
            param_info.blob,
            make("_moment"),
            make("_lr_avg", shape=[1], value=float(self.alpha)),
            make("_mu_avg", shape=[1], value=float(self.mu)),
            make("_curv_win", shape=[self.curv_win_width]),
            make("_g_avg"),
            make("_g2_avg"),
            make("_scalars_memory", shape=[5]),
        ]
        self._aux_params.shared.append(iteration := BuildUniqueMutexIter(param_init_net, net))
        names = "beta", "epsilon", "curv_win_width", "zero_debias"
        settings = {name: getattr(self, name) for name in names}
        net.YellowFin([*state, param_info.grad, iteration], state, **settings)
