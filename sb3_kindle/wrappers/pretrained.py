"""What a wrapper takes over from a trained agent."""

import pkgutil
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_kindle.circuit import RewardCircuit
from sb3_kindle.circuit.env_reference import copy_sharing_envs
from sb3_kindle.layout import Layout
from sb3_kindle.models.actions import make_action_adapter
from sb3_kindle.models.layers import private_seed
from sb3_kindle.tasks import channels_first
from sb3_kindle.wrappers.predictor import Predictor

# Named as Gymnasium names an entry point, because the wrappers do not otherwise depend on the algorithm.
AGENT_CLASS = "sb3_kindle:Kindle"


def _load_agent(path: str | PathLike) -> Any:
    numpy_state = np.random.get_state()
    try:
        # Loading builds new networks first, and would reseed the global generators with the agent's seed.
        with private_seed(0):
            return pkgutil.resolve_name(AGENT_CLASS).load(path, device="cpu", seed=None)
    finally:
        np.random.set_state(numpy_state)


@dataclass(frozen=True, repr=False)
class PretrainedParts:
    """Copies of an agent's networks and circuit for its current env. The agent itself is never changed."""

    predictor: Predictor
    circuit: RewardCircuit
    circuit_kwargs: dict[str, Any]
    homeostasis: Any

    @classmethod
    def of(cls, model: Any) -> "PretrainedParts":
        """From a ``Kindle``, or the path of its checkpoint."""
        if isinstance(model, cls):
            return copy_sharing_envs(model)
        agent = _load_agent(model) if isinstance(model, (str, PathLike)) else model
        if not hasattr(agent, "tasks"):
            raise ValueError(f"model={model!r} is not valid. Use a Kindle, or the path of its checkpoint.")
        if agent.tasks.current.spec.normalised:
            raise ValueError(
                f"model={model!r} learned under VecNormalize, so its networks cannot read the raw observations that a "
                "wrapper sees. Train it without VecNormalize; Kindle scales observations itself."
            )
        if agent.recurrent:
            raise ValueError(
                f"model={model!r} has recurrent=True, and its world model reads a memory that a wrapper does not keep. "
                "Start the wrapper from an agent without memory, or from none."
            )
        policy = agent.policy
        actions = make_action_adapter(policy.action_space, replace(policy.action_options, sigma_per_head=False))
        parts = (policy.adapter().observations, actions, policy.encoder, policy.world_model)
        predictor = Predictor(*deepcopy(parts)).cpu()
        circuit = copy_sharing_envs(agent.tasks.current.circuit)
        return cls(predictor, circuit, dict(agent.circuit_kwargs or {}), agent.homeostasis)

    def transposed_fields(self, layout: Layout, raw_space: spaces.Space, action_space: spaces.Space) -> list[int]:
        """The fields of an env's observation that SB3 turned channels first for the agent.

        :raises ValueError: If the env's spaces differ from the agent's in any other way.
        """
        known = self.predictor.observations.layout
        pairs = list(zip(layout.fields, known.fields, strict=False))
        fits = len(layout.fields) == len(known.fields) and all(
            theirs.space in (own.space, channels_first(own.space)) for own, theirs in pairs
        )
        if not fits or raw_space != self.circuit.layout.space or action_space != self.predictor.actions.space:
            raise ValueError(
                f"The model knows the observations {known.space} and the actions {self.predictor.actions.space}, and "
                f"the env has {layout.space} and {action_space}. Wrap the env as it was wrapped for the model."
            )
        return [number for number, (own, theirs) in enumerate(pairs) if own.space != theirs.space]
