"""All the networks that belong to one env rather than to the shared core."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_kindle.config import EXPLORATION
from sb3_kindle.models.actions import ActionOptions, Gaussian, make_action_adapter
from sb3_kindle.models.critic import Critic
from sb3_kindle.models.heads import HEAD_COUNT, ValueReadout
from sb3_kindle.models.layers import xavier_linear
from sb3_kindle.models.observations import ObservationAdapter, ObservationOptions
from sb3_kindle.models.privileged import Privileged

RARE_LOGIT = -4.0
INITIAL_LOG_TEMPERATURE = -3.0


class AdapterSpec(NamedTuple):
    """What it takes to build an adapter again. ``readers`` is empty until one has been built."""

    observation_space: spaces.Space
    action_space: spaces.Space
    readers: Sequence[str] = ()
    privileged_keys: Sequence[Any] = ()


class CoreSizes(NamedTuple):
    """The widths that an adapter reads from the core, and what its critic is made of."""

    latent_dim: int
    value_dim: int
    world_model_dim: int
    critic_dim: int
    activation_fn: type[nn.Module]


class EnvAdapter(nn.Module):
    """Observations in, and actions and values out. Rewards are an env's own, and so is what predicts them."""

    def __init__(
        self, spec: AdapterSpec, inputs: ObservationOptions, outputs: ActionOptions, core: CoreSizes, first_slot: int
    ) -> None:
        super().__init__()
        self.observations = ObservationAdapter(
            spec.observation_space, inputs, first_slot, spec.readers, spec.privileged_keys
        )
        self.actions = make_action_adapter(spec.action_space, outputs)
        self.values = ValueReadout(core.value_dim)
        #: From the world model's hidden layer, the reward and the logit of an ending.
        self.outcomes = xavier_linear(core.world_model_dim, 2, gain=0.01)
        nn.init.constant_(self.outcomes.bias[1:], RARE_LOGIT)
        sizes = (core.latent_dim, self.actions.width, isinstance(self.actions, Gaussian), core.critic_dim)
        self.critic = Critic(*sizes, core.activation_fn)
        layout = self.observations.layout
        hidden = [number for number in range(len(layout.fields)) if number not in self.observations.numbers]
        self.privileged = Privileged(layout, hidden, inputs, core.critic_dim, core.latent_dim) if hidden else None
        self.spec = spec._replace(readers=self.observations.reader_names)
        #: Whether the policy has learned within action masks here. It then knows nothing of illegal actions.
        self.masked = False
        # In a list, because replacing a module's attribute makes the accelerator rebuild its graphs.
        self._chosen_head = [EXPLORATION]
        #: The mean magnitude of the actor's weights when this env was entered; 0 if it is unknown. It is saved with
        #: them, so that loading untrained weights does not count as pretraining.
        self.entry_checksum = 0.0
        #: Of each head's entropy bonus, where ``ent_coef`` is not given.
        self.log_temperature = nn.Parameter(th.full((HEAD_COUNT,), INITIAL_LOG_TEMPERATURE))

    @property
    def chosen_head(self) -> int:
        """The head that ``predict`` and the policy's methods use."""
        return self._chosen_head[0]

    @chosen_head.setter
    def chosen_head(self, head: int) -> None:
        self._chosen_head[0] = head

    def get_extra_state(self) -> th.Tensor:
        """A float tensor, since code that averages or perturbs a ``state_dict`` expects nothing else."""
        flags = [self.masked, self.chosen_head, self.observations.has_fixed_scaling]
        return th.tensor([*flags, self.entry_checksum], dtype=th.float32)

    def set_extra_state(self, state: th.Tensor) -> None:
        flags = (state[:3] > 0.5).tolist()
        self.masked = flags[0]
        self.chosen_head = int(flags[1])
        self.observations.has_fixed_scaling = any(flags[2:])
        self.entry_checksum = float(state[3:].sum())

    def informed(self, latents: th.Tensor, arrays: Sequence[th.Tensor]) -> th.Tensor:
        """z as the value and the critic read it, given the observations that it came from."""
        return latents if self.privileged is None else latents + self.privileged(arrays).view_as(latents)

    def observe(self, arrays: Sequence[th.Tensor]) -> None:
        """Update the statistics of all fields."""
        self.observations.observe(arrays)
        if self.privileged is not None:
            self.privileged.observe(arrays)
