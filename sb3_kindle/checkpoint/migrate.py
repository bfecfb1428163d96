"""Turns what an earlier format version saved into what today's code loads. Parts that it lacks start again."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_kindle.checkpoint import from_version_2, from_version_3
from sb3_kindle.models.optimizer import get_group_key, match_state

# The optimiser's groups that have the same parameters in every version.
UNCHANGED_GROUPS = ("input", "encoder", "world_model", "outcomes", "credit", "value")
ADDED_SETTINGS = {"exploration_fraction": "auto", "exploration_gamma": 0.95, "preset": "small", "learner_kwargs": None}


def migrate_model(life: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a loaded model's ``__dict__``, and return its learner's state."""
    version = life["format_version"]
    if version < 3:
        from_version_2.migrate_attributes(attributes, life["active"])
        life = from_version_2.migrate_life(life, attributes)
    if version < 4:
        attributes |= ADDED_SETTINGS
        from_version_3.migrate_attributes(attributes)
        life = from_version_3.migrate_life(life, attributes)
    return life


def migrate_policy(weights: Mapping[str, th.Tensor], initial: Mapping[str, th.Tensor]) -> Mapping[str, th.Tensor]:
    """A policy's ``state_dict`` of any version, given the ``initial`` one of the policy that is to load it."""
    # The old output layer has half the rows. Its size tells the version even of a dict with only some of the weights.
    key = "action_net.output.weight"
    if key not in weights or 2 * len(weights[key]) != len(initial[key]):
        return weights
    return from_version_3.migrate_policy(from_version_2.migrate_weights(weights), initial)


def migrate_optimizer(saved: dict[str, Any], optimizer: th.optim.Optimizer) -> dict[str, Any]:
    """The ``state_dict`` of a policy's optimiser. The groups whose parameters have changed keep what they have now."""
    keys = list(map(get_group_key, saved["param_groups"]))
    names = [name for name, _ in keys]
    if None in names:  # a user's own optimiser, whose groups have only their order
        return saved
    if "temperature" not in names:  # before version 4
        keys = [key for key in keys if key[0] in UNCHANGED_GROUPS]
    return match_state(saved, optimizer, keys)


def migrate_wrapper(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a reward wrapper, of any version."""
    circuit = state["circuit"] if "views" in state["circuit"] else from_version_2.migrate_circuit(state["circuit"])
    learner = state["learner"]
    if learner:
        learner = learner | {"networks": from_version_2.migrate_weights(learner["networks"])}
    return state | {"circuit": from_version_3.migrate_circuit(circuit), "learner": learner}
