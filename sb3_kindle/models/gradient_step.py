"""The update: one function of fixed-shape tensors that every loss goes through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th

from sb3_kindle.models.optimizer import FlatAdam, flatten


class Loss(NamedTuple):
    """The scalar to descend, and others to log."""

    value: th.Tensor
    statistics: dict[str, th.Tensor]


class GradientStep:
    """Loss, gradient, clipping and the optimiser's step.

    It reads nothing back from the device and never branches on data, so the same code runs eagerly, compiled, and as
    a CUDA graph. Statistics add up in a tensor, to be read once a rollout.

    :param groups: The numbers of the optimiser's parameter groups that this loss trains.
    :param max_grad_norm: A tensor, so that a change needs no new graph.
    :param clip_groups: Clip each group's gradient by itself, so that a large loss does not shrink a small one's step.
    """

    def __init__(
        self,
        loss: Callable[..., Loss],
        optimizer: th.optim.Optimizer,
        groups: Sequence[int],
        max_grad_norm: th.Tensor,
        clip_groups: bool = False,
    ) -> None:
        self.loss, self.optimizer, self.groups, self.max_grad_norm = loss, optimizer, list(groups), max_grad_norm
        self.clip_groups = clip_groups
        self.names: list[str] = []
        self.totals = max_grad_norm.new_zeros(32)

    def __call__(self, *batch: Any) -> tuple[()]:
        groups = [self.optimizer.param_groups[number] for number in self.groups]
        with th.enable_grad():
            loss, statistics = self.loss(*batch)
            parameters = [p for group in groups for p in group["params"] if p.requires_grad]
            found = iter(th.autograd.grad(loss, parameters, materialize_grads=True) if parameters else ())
        with th.no_grad():
            gradients = [
                flatten([next(found) if p.requires_grad else th.zeros_like(p) for p in group["params"]])
                for group in groups
            ]
            norms = [th.linalg.vector_norm(gradient) for gradient in gradients]
            sizes = th.stack(norms) if self.clip_groups else th.linalg.vector_norm(th.stack(norms))
            clips = (self.max_grad_norm / (sizes + 1e-6)).clamp(max=1.0)
            self._descend(list(map(th.Tensor.mul_, gradients, clips if self.clip_groups else [clips] * len(norms))))
            self.names = ["calls", "total_loss", *statistics, *(f"grad_norm_{group['name']}" for group in groups)]
            self.totals[: len(self.names)].add_(th.stack([th.ones_like(loss), loss, *statistics.values(), *norms]))
        return ()

    def _descend(self, gradients: list[th.Tensor]) -> None:
        if isinstance(self.optimizer, FlatAdam):
            for number, gradient in zip(self.groups, gradients, strict=True):
                self.optimizer.descend(number, gradient)
            return
        for number, gradient in zip(self.groups, gradients, strict=True):
            parameters = self.optimizer.param_groups[number]["params"]
            for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()

    def report(self) -> dict[str, float]:
        """The ``calls`` and the mean of each statistic since the last report; empty if there was no step."""
        calls, *totals = self.totals.tolist()
        self.totals.zero_()
        means = {name: total / calls for name, total in zip(self.names[1:], totals, strict=False) if calls}
        return means and means | {"calls": calls}
