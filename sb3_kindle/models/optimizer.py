"""Adam on one flat vector for each parameter group."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch as th

_SAVED = ("mean", "square", "mean_share", "square_share")


class _Block(NamedTuple):
    weights: th.Tensor
    mean: th.Tensor
    square: th.Tensor
    # Adam's bias corrections, 1 − β^t. As running means of 1 they need no power, which a compiler would take anew for
    # every weight.
    mean_share: th.Tensor
    square_share: th.Tensor
    rate: th.Tensor
    one: th.Tensor


class FlatAdam(th.optim.Optimizer):
    """The same rule as ``torch.optim.Adam``, in a form that can be traced into the update's graph.

    A group's parameters are views of one vector, so a step costs a dozen operations a group however many layers it
    has, and the rate is a tensor, so that a schedule needs no new graph. torch's fused Adam doubles the time of a small
    update on a CPU, and cannot be compiled together with the backward pass.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-5) -> None:
        self.blocks: list[_Block] = []
        #: The group index and the offset of each parameter that was frozen at the last ``sync``.
        self.frozen: set[tuple[int, int]] = set()
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        weights = th.cat([parameter.detach().flatten() for parameter in self.param_groups[-1]["params"]])
        moments, scalars = [th.zeros_like(weights) for _ in range(2)], [weights.new_full((), n) for n in (0, 0, 0, 1)]
        self.blocks.append(_Block(weights, *moments, *scalars))
        self.sync()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "blocks": self.blocks, "frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.sync()  # a copy's weights have left the vector, and at another alignment their products round differently

    def sync(self) -> None:
        """Take up the groups' rates, and any parameter that ``.to()`` or an assignment has moved out of its vector."""
        for number, group in enumerate(self.param_groups):
            parameters = group["params"]
            if self.blocks[number].weights.device != parameters[0].device:
                self.blocks[number] = _Block(*(tensor.to(parameters[0].device) for tensor in self.blocks[number]))
            block = self.blocks[number]
            block.rate.fill_(group["lr"])
            start, address = 0, block.weights.data_ptr()
            for parameter in parameters:
                part = slice(start, start + parameter.numel())
                if parameter.data_ptr() != address + start * parameter.itemsize:
                    parameter.data = block.weights[part].view_as(parameter).copy_(parameter.data)
                if not parameter.requires_grad:
                    block.mean[part] = 0.0  # or momentum would go on moving a frozen layer
                    self.frozen.add((number, start))
                elif (number, start) in self.frozen:
                    self.frozen.remove((number, start))
                    # The group shares its bias corrections, under which empty moments give steps of up to 6 × lr.
                    if not block.square[part].any():
                        for name in _SAVED:
                            getattr(block, name).zero_()
                start = part.stop

    def descend(self, number: int, gradient: th.Tensor) -> None:
        """Update one group from its flat gradient."""
        weights, mean, square, mean_share, square_share, rate, one = self.blocks[number]
        (mean_decay, square_decay), eps = (self.param_groups[number][key] for key in ("betas", "eps"))
        mean_share.lerp_(one, 1 - mean_decay)
        square_share.lerp_(one, 1 - square_decay)
        mean.lerp_(gradient, 1 - mean_decay)
        square.lerp_(gradient * gradient, 1 - square_decay)
        rms = (square / square_share).sqrt_().add_(eps)
        weights.addcdiv_(mean * (rate / mean_share), rms, value=-1)

    def drop_denormals(self) -> None:
        """The moments of a weight with no gradient would decay to denormal numbers, which slow many CPUs."""
        for block in self.blocks:
            for moment in (block.mean, block.square):
                th.hardshrink(moment, 1e-30, out=moment)

    @th.no_grad()
    def step(self, closure: Any = None) -> Any:
        """The usual interface, for gradients that ``backward()`` has left on the parameters."""
        loss = None if closure is None else th.enable_grad()(closure)()
        self.sync()
        for number, group in enumerate(self.param_groups):
            if any(parameter.grad is not None for parameter in group["params"]):
                self.descend(number, flatten([th.zeros_like(p) if p.grad is None else p.grad for p in group["params"]]))
        return loss

    def state_dict(self) -> dict[str, Any]:
        moments = [{name: getattr(block, name) for name in _SAVED} for block in self.blocks]
        return {"state": dict(enumerate(moments)), "param_groups": super().state_dict()["param_groups"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # In place, because traced graphs hold these very tensors.
        for number, (block, group) in enumerate(zip(self.blocks, state_dict["param_groups"], strict=True)):
            for name in _SAVED:
                getattr(block, name).copy_(state_dict["state"][number][name])
            self.param_groups[number] |= {key: group[key] for key in ("lr", "betas", "eps")}


def get_group_key(group: Mapping[str, Any]) -> tuple[str | None, int | None]:
    """The name and the env number, which identify a parameter group in any order of groups."""
    return group.get("name"), group.get("env")


def match_state(saved: dict[str, Any], optimizer: th.optim.Optimizer, keys: Container[Any]) -> dict[str, Any]:
    """The optimiser's ``state_dict``, with the hyperparameters of each ``saved`` group that has the same key.

    :param keys: The groups that also take the saved moments, if their sizes are equal.
    """
    result = optimizer.state_dict()
    saved_indices = {get_group_key(group): index for index, group in enumerate(saved["param_groups"])}
    for index, group in enumerate(result["param_groups"]):
        saved_index = saved_indices.get(get_group_key(group))
        if saved_index is None:
            continue
        saved_group = saved["param_groups"][saved_index]
        group |= saved_group | {"params": group["params"]}
        if get_group_key(group) not in keys or len(group["params"]) != len(saved_group["params"]):
            continue
        # FlatAdam has a state for each group, and torch's optimisers have one for each parameter.
        if isinstance(optimizer, FlatAdam):
            if saved["state"][saved_index]["mean"].shape == result["state"][index]["mean"].shape:
                result["state"][index] = saved["state"][saved_index]
            continue
        for parameter_id, saved_id in zip(group["params"], saved_group["params"], strict=True):
            result["state"].pop(parameter_id, None)
            if saved_id in saved["state"]:
                result["state"][parameter_id] = saved["state"][saved_id]
    return result


def flatten(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.flatten() for tensor in tensors])
