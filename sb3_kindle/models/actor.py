"""From observations to actions."""

from typing import Any, Protocol

import torch as th
from torch import nn

from sb3_kindle.models.adapter import EnvAdapter
from sb3_kindle.models.encoder import Encoder
from sb3_kindle.models.heads import ActionNetwork, Heads


class Core(Protocol):
    encoder: Encoder
    action_net: ActionNetwork


def choose_actions(
    core: Core,
    adapter: EnvAdapter,
    observation: Any,
    heads: Heads,
    noise: th.Tensor | None,
    legal: th.Tensor | None,
    memory: th.Tensor | None,
) -> tuple[th.Tensor, th.Tensor | None]:
    """Samples for a batch of observations, and the memory after them. Without noise they are the likeliest actions."""
    inputs = adapter.observations
    tokens = inputs(observation)
    latents, memory = core.encoder.remember(core.encoder(tokens), memory, inputs.latent_step_rms)
    return adapter.actions.choose(core.action_net(latents, tokens, heads), noise, legal), memory


class Actor(nn.Module):
    """The deterministic policy of one head in one env, on tensors alone. It shares its weights with the agent."""

    def __init__(self, adapter: EnvAdapter, encoder: Encoder, action_net: ActionNetwork, head: int) -> None:
        super().__init__()
        # Only the parts that act, since torch.export saves every weight of a module, used or not.
        self.adapter: Any = nn.ModuleDict({"observations": adapter.observations, "actions": adapter.actions})
        self.encoder = encoder
        self.action_net = action_net
        self.head = head

    def forward(self, observation: Any, action_masks: th.Tensor | None = None, memory: th.Tensor | None = None) -> Any:
        """The actions for a batch of observations, within their bounds. A recurrent policy also returns its memory."""
        samples, memory = choose_actions(self, self.adapter, observation, self.head, None, action_masks, memory)
        actions = self.adapter.actions.limit(samples)
        return actions if memory is None else (actions, memory)
