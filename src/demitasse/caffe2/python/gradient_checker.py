"""`caffe2.python.gradient_checker`: gradients against central differences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from demitasse.caffe2.building.autodiff import GradientRegistry
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.caffe2.runtime.subjects import subject_of
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.testing import Subject, check_agreement, check_gradient
from demitasse.testing.checks import check_inference, densified, gradients, slopes


def getGradientForOp(op: Any) -> tuple[list[Any], list[Any]]:
    return GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


class GradientChecker:
    """For one operator. The loss is half the sum of the squares of some outputs."""

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: Any = None,
        workspace_name: str = "gradient_check",
        input_device_options: Any = None,
    ) -> None:
        self._stepsize, self._threshold, self._device = stepsize, threshold, device_option

    def CheckSimple(
        self,
        op: Any,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Iterable[int],
        grad_ops: Sequence[Any] | None = None,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, Any, Any]:
        """Whether they agree, the gradient, and its estimate. `grad_ops` write `{input}_grad`."""

        def differentiate(op: Any, given: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
            if grad_ops is None:
                return GradientRegistry.GetGradientForOp(op, given)
            return grad_ops, [
                f"{x}_grad" if i == input_to_check else None for i, x in enumerate(op.input)
            ]

        subject = subject_of(op, self._device, differentiate)
        check_inference(subject, inputs, subject.run(*inputs), ensure_outputs_are_inferred)
        grad, estimate = slopes(
            subject, inputs, input_to_check, outputs_with_grads, self._stepsize, None
        )
        limit = self._threshold
        agrees = grad.shape == estimate.shape and np.allclose(grad, estimate, limit, limit)
        return bool(agrees), grad, estimate


def _net_subject(
    net: Net, names: Sequence[str], outputs: Sequence[Any], losses: Sequence[Any]
) -> Subject:
    workspace, whole = Workspace(), net.Clone(f"{net.Name()}_with_gradient")
    for name in set(subnets.boundary(net.Proto().op)[0]) - set(names):
        if Workspace.current.has_blob(name):
            workspace.feed_blob(name, Workspace.current.fetch_blob(name))
    grads = whole.AddGradientOperators({loss: f"{loss}_grad" for loss in losses}, wanted=names)

    def feed(inputs: Iterable[Any], names: Iterable[str]) -> None:
        for name, value in zip(names, inputs, strict=True):
            workspace.feed_blob(name, value)

    def run(*inputs: Any) -> list[Any]:
        feed(inputs, names)
        (workspace.nets.get(net.Name()) or workspace.create_net(net)).run()
        return list(map(workspace.fetch_blob, outputs))

    def gradient(given: Sequence[Any], *inputs: Any) -> list[Any]:
        feed([*inputs, *given], [*names, *(f"{loss}_grad" for loss in losses)])
        workspace.run(whole)
        return [
            GradientSlice(*map(workspace.fetch_blob, g))
            if isinstance(g, tuple)
            else g and workspace.fetch_blob(g)
            for g in (grads.get(BlobReference(name)) for name in names)
        ]

    return Subject(run, gradient)


class NetGradientChecker:
    @staticmethod
    def Check(
        net: Net,
        outputs_with_grad: Sequence[Any],
        input_values: Mapping[Any, Any],
        input_to_check: Any,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Check the gradient of one input of a net."""
        names, count = list(map(str, input_values)), len(outputs_with_grad)
        check_gradient(
            _net_subject(net, names, outputs_with_grad, outputs_with_grad),
            list(input_values.values()),
            names.index(str(input_to_check)),
            outputs=range(count),
            threshold=threshold,
            stepsize=step_size,
            seed=None,
        )

    @staticmethod
    def CompareNets(
        nets: Sequence[Net],
        outputs: Sequence[Sequence[Any]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Sequence[Any],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Check that nets give the same outputs, and the same gradients of some inputs."""
        values = {str(name): value for name, value in (input_values or {}).items()}
        for name in map(str, inputs_with_grads):
            if name not in values:
                values[name] = Workspace.current.fetch_blob(name)
        names = [*values]

        def with_gradients(net: Net, blobs: Sequence[Any]) -> Subject:
            subject = _net_subject(net, names, blobs, [blobs[i] for i in outputs_with_grad_ids])

            def run(*inputs: Any) -> list[Any]:
                results = subject.run(*inputs)
                found = gradients(subject, [results[i] for i in outputs_with_grad_ids], inputs)
                places = [names.index(str(name)) for name in inputs_with_grads]
                return [*results, *(densified(found[i], inputs[i]) for i in places)]

            return Subject(run)

        subjects = list(map(with_gradients, nets, outputs))
        check_agreement(subjects, list(values.values()), threshold=threshold)
