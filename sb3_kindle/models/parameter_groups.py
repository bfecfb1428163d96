"""Assigns each parameter of a policy to an optimiser group, by its location in the module tree."""

from typing import Any

import torch as th
from torch import nn

from sb3_kindle.models.critic import Critic
from sb3_kindle.models.fields import Symbols

# Each group's name, and the attributes that hold its parameters. Those of any other attribute are in EXTRA_GROUP.
CORE_GROUPS: dict[str, tuple[str, ...]] = {
    "encoder": ("encoder",),
    "world_model": ("world_model",),
    "credit": ("credit_assigner",),
    "policy": ("action_net",),
    "value": ("value_net",),
}
ADAPTER_GROUPS = {
    "input": ("observations", "privileged"),
    "output": ("values", "actions"),
    "outcomes": ("outcomes",),
    "critic": ("critic",),
    "temperature": ("log_temperature",),
}
EXTRA_GROUP = "extra"


def _find_constants(policy: nn.Module) -> set[th.Tensor]:
    """The parameters that no optimiser may update: target networks and one-hot tables."""
    constants: set[th.Tensor] = set()
    for module in policy.modules():
        if isinstance(module, Critic):
            constants.update(module.target.parameters())
        elif isinstance(module, Symbols) and module.is_one_hot:
            constants.update(module.parameters())
    return constants


def build_parameter_groups(policy: nn.Module) -> list[dict[str, Any]]:
    """The non-empty groups of the core and of each adapter. A shared parameter is in the first that has it.

    Frozen parameters are included, so that they train once they are unfrozen.
    """
    constants = _find_constants(policy)
    names = [*CORE_GROUPS, *ADAPTER_GROUPS, EXTRA_GROUP]
    groups: dict[tuple[int, str], list[nn.Parameter]] = {}
    for path, parameter in policy.named_parameters():
        # FlatAdam holds a group in one float32 vector, which a quantised backbone cannot join.
        if parameter in constants or not (parameter.requires_grad or parameter.dtype == th.float32):
            continue
        attribute, *rest = path.split(".")
        env_number = -1
        table = CORE_GROUPS
        if attribute == "adapters":
            env_number = int(rest[0])
            attribute = rest[1]
            table = ADAPTER_GROUPS
        name = next((name for name, attributes in table.items() if attribute in attributes), EXTRA_GROUP)
        groups.setdefault((env_number, name), []).append(parameter)
    return [
        {"params": groups[env_number, name], "name": name} | ({} if env_number < 0 else {"env": env_number})
        for env_number, name in sorted(groups, key=lambda key: (key[0], names.index(key[1])))
    ]
