"""The optimizers. Keywords that one does not know go to its learning rate's policy."""

from __future__ import annotations

from functools import partial
from typing import Any

from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.python import workspace
from demitasse.caffe2.python._optimizer_base import Optimizer, device_constant
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, log
from demitasse.errors import BadValue


def _operator(net: Any, kind: str, grad: list[Any], by_row: bool = False) -> Any:
    if by_row and len(grad) == 1:
        raise BadValue(f"rowWise needs a sparse gradient, but {grad[0]} is dense")
    return getattr(net, "RowWise" * by_row + "Sparse" * (len(grad) - 1) + kind)


def _reports(optimizer: Optimizer, param: Any, grad: list[Any]) -> list[Any]:
    """The further outputs of a dense step."""
    count = 2 if optimizer.output_effective_lr_and_update else int(optimizer.output_effective_lr)
    return [] if grad[1:] else [param + "_effective_lr", param + "_update"][:count]


def refuse(**options: Any) -> None:
    if given := [name for name, value in options.items() if value]:
        raise BadValue(f"{' and '.join(given)} would need other operators; {WHAT_IS_MISSING}")


def require_dense(optimizer: Optimizer, info: Any) -> None:
    if isinstance(info.grad, GradientSlice):
        raise BadValue(f"{type(optimizer).__name__} cannot take the sparse gradient of {info.blob}")


class SgdOptimizer(Optimizer):
    _rate = "base_learning_rate"

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if kwargs.pop("weight_decay", None):  # Caffe2's own CIFAR tutorials pass it.
            log.warning("as in Caffe2, SGD ignores weight_decay: call add_weight_decay")
        self._keep(locals())

    def _with_momentum(
        self, net: Any, init_net: Any, param: Any, grad: Any, lr: Any, of: Any
    ) -> None:
        moment, (*indices, values) = self._state(init_net, of, "_momentum", like=[param]), grad
        _operator(net, "MomentumSGDUpdate", grad)(
            [values, moment, lr, param, *indices],
            [values, moment, param],
            momentum=self.momentum,
            nesterov=self.nesterov,
        )

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param = param_info.blob
        lr, _ = self._lr(net, param_init_net, param_info, -1 if self.momentum else 1)
        self._aux_params.shared.append(one := device_constant(param_init_net, "ONE", 1))
        grad = self._gradient(net, param_info)
        if self.momentum:
            self._with_momentum(net, param_init_net, param, grad, lr, param)
        else:
            (net.ScatterWeightedSum if grad[1:] else net.WeightedSum)(
                [param, one, *grad, lr], param
            )


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """A float16 parameter that has a float32 copy is updated through the copy."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = "fixed",
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs
        )

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        if (exact := (param_info.blob_copy or {}).get(TensorProto.FLOAT)) is None:
            super()._run(net, param_init_net, param_info)
            return
        require_dense(self, param_info)
        lr, _ = self._lr(net, param_init_net, param_info, -1)
        grad = net.HalfToFloat(param_info.grad, param_info.grad + "_fp32")
        self._with_momentum(net, param_init_net, exact, [grad], lr, param_info.blob)
        net.FloatToHalf(exact, param_info.blob)


class WeightDecayBuilder(Optimizer):
    """Adds a multiple of the parameter to its gradient."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self.weight_decay = weight_decay

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        require_dense(self, param_info)
        one = device_constant(param_init_net, "ONE", 1)
        decay = device_constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)


class AdagradOptimizer(Optimizer):
    """`weight_decay` leaves parameters of one axis alone."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Any = None,
        swa_options: Any = None,
        ema_options: Any = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())
        refuse(pruning_options=pruning_options, swa_options=swa_options, ema_options=ema_options)
        #: An init net, and the shapes of its blobs.
        self._inferred: tuple[Any, dict[str, Any]] = None, {}

    def _rank(self, init_net: Any, name: str) -> int:
        net, shapes = self._inferred
        if net is not init_net or (name not in shapes and init_net.BlobIsDefined(name)):
            shapes, _ = workspace.InferShapesAndTypes([init_net])
            self._inferred = init_net, shapes
        return len(shapes.get(name, ()))

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, iteration) = param_info.blob, self._lr(net, param_init_net, param_info)
        make = self._row_state if self.rowWise else self._state
        state = [param, make(param_init_net, param, "_avg" * self.rowWise + "_squared_sum")]
        grad, decay = self._gradient(net, param_info), self.weight_decay or None
        if grad[1:] and self.decay != 1:
            raise BadValue(f"decay must be 1 for the sparse gradient of {param}")
        if decay and not grad[1:]:
            decay = None if self._rank(param_init_net, str(param)) == 1 else decay
        counters = self._counters(param_init_net, param, iteration)
        counts = counters[1:] if self.rowWise else []
        _operator(net, "Adagrad", grad, self.rowWise)(
            [*state, *grad, lr, *counts],
            state + _reports(self, param, grad),
            epsilon=self.epsilon,
            decay=None if grad[1:] else float(self.decay),
            weight_decay=decay,
            counter_halflife=self.counter_halflife if counts else None,
            engine=self.engine,
        )
        if counters and grad[1:]:
            life = self.counter_halflife
            net.RowWiseCounter([*counters, grad[0], iteration], counters, counter_halflife=life)
        if scaling := self.weight_scale:
            when = {"stepsize": scaling.stepsize, "upper_bound_iter": scaling.upper_bound_iter}
            for blob in state[: 1 + bool(scaling.to_aux)]:
                net.WeightScale([blob, iteration], blob, scale=float(scaling.scale), **when)

    def _counters(self, init_net: Any, param: Any, iteration: Any) -> list[Any]:
        """For each row, when it was last updated and how often, if that is asked for."""
        if self.counter_halflife <= 0:
            return []
        self._aux_params.shared.append(iteration)
        make = partial(self._row_state, init_net, param)
        counts = make("_update_counter", dtype=TensorProto.DOUBLE)
        return [make("_prev_update_iter", value=0, dtype=TensorProto.INT64), counts]


class WngradOptimizer(Optimizer):
    def __init__(
        self,
        alpha: float = 1.0,
        epsilon: float = 1e-9,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        moment_init: float = 100.0,
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, _) = param_info.blob, self._lr(net, param_init_net, param_info)
        b = self._state(param_init_net, param, "_moment", shape=[1], value=float(self.moment_init))
        grad = self._gradient(net, param_info)
        outputs = [param, b, *_reports(self, param, grad)]
        _operator(net, "Wngrad", grad)([param, b, *grad, lr], outputs, epsilon=self.epsilon)


class StormOptimizer(Optimizer):
    _rate = "lr"

    def __init__(
        self,
        lr: float = 0.1,
        momentum: float = 10.0,
        beta: float = 0.1,
        grad_sq_init: float = 0.01,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, _) = param_info.blob, self._lr(net, param_init_net, param_info)
        state, start = [param, self._state(param_init_net, param, "_moment")], self.grad_sq_init
        state.append(
            self._state(param_init_net, param, "_grad_sq_sum", shape=[1], value=float(start))
        )
        grad = self._gradient(net, param_info)
        _operator(net, "Storm", grad)(
            [*state, *grad[::-1], lr], state, momentum=self.momentum, beta=self.beta
        )


class AdadeltaOptimizer(Optimizer):
    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, _) = param_info.blob, self._lr(net, param_init_net, param_info)
        ends = "_squared_moment", "_squared_moment_update"
        state = [param, *(self._state(param_init_net, param, end) for end in ends)]
        grad = self._gradient(net, param_info)
        _operator(net, "Adadelta", grad)(
            [*state, *grad, lr], state, epsilon=self.epsilon, decay=self.decay
        )


class FtrlOptimizer(Optimizer):
    _kind = "Ftrl"

    def __init__(
        self,
        alpha: float = 0.01,
        beta: float = 1e-4,
        lambda1: float = 0,
        lambda2: float = 0,
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
    ) -> None:
        super().__init__()
        self._keep(locals())

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, grad = param_info.blob, self._gradient(net, param_info)
        nz = self._state(param_init_net, param, f"_{self._kind.lower()}_nz", extra_shape=[2])
        settings = {k: float(getattr(self, k)) for k in ("alpha", "beta", "lambda1", "lambda2")}
        _operator(net, self._kind, grad)([param, nz, *grad], [param, nz], **settings)


class AdamOptimizer(Optimizer):
    """`use_smart_decay` changes nothing for dense gradients."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())
        if use_smart_decay and (rowWise or enableRAdam or use_lr_adaption):
            raise BadValue("use_smart_decay cannot go with rowWise, enableRAdam or use_lr_adaption")

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        param, (lr, iteration) = param_info.blob, self._lr(net, param_init_net, param_info)
        self._aux_params.shared.append(iteration)
        make, grad = (
            self._row_state if self.rowWise else self._state,
            self._gradient(net, param_info),
        )
        state = [param, self._state(param_init_net, param, "_first_moment")]
        state.append(make(param_init_net, param, "_avg" * self.rowWise + "_second_moment"))
        update = _operator(net, "Adam", grad, self.rowWise)
        if self.use_smart_decay:  # Caffe2's checkpoints have this blob even where it is idle.
            seen = self._row_state(
                param_init_net, param, "_last_seen", value=0, dtype=TensorProto.INT64
            )
            if grad[1:]:
                update, state = net.SmartDecaySparseAdam, [*state, seen]
        direction = [param + "_effective_grad"] if self.use_lr_adaption else []
        update(
            [*state, *grad, lr, iteration],
            state + direction,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            enableRAdam=self.enableRAdam or None,
        )
        if direction:
            net.LearningRateAdaption(
                [lr, grad[-1], *direction],
                lr,
                lr_alpha=self.lr_alpha,
                normalized_lr_adaption=self.normalized_lr_adaption,
            )


class RmsPropOptimizer(Optimizer):
    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._keep(locals())

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        require_dense(self, param_info)
        param, (lr, _) = param_info.blob, self._lr(net, param_init_net, param_info, -1)
        state = [self._state(param_init_net, param, end) for end in ("_mean_squares", "_momentum")]
        step, _, moment = net.RmsProp(
            [param_info.grad, *state, device_constant(param_init_net, "ONE", 1)],
            [param + "_grad_o", *state],
            decay=self.decay,
            momentum=self.momentum,
            epsilon=self.epsilon,
        )
        net.MomentumSGDUpdate([step, moment, lr, param], [step, moment, param])
