"""The settings that the losses read. A number is a tensor, so that a schedule needs no new graph."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch as th

from sb3_kindle.config import IterationConfig
from sb3_kindle.models.heads import HEAD_COUNT


class LossOptions(NamedTuple):
    """The settings that change a loss's graph."""

    has_critic: bool
    clips_values: bool
    tunes_temperature: bool
    head_count: int
    lookahead_steps: int
    statistics_window: int

    @classmethod
    def read(cls, config: IterationConfig) -> Self:
        flags = (config.has_critic, config.clip_range_vf is not None, config.ent_coef is None)
        return cls(*flags, config.head_count, config.lookahead_steps, config.statistics_window)


@dataclass
class Coefficients:
    """The fields of :class:`IterationConfig` with the same names.

    :param gammas: One for each head, as is ``clip_range_vf``, which is in the units of standardised values.
    :param head_weights: Of each head's losses on replayed steps. They sum to 1.
    :param policy_weight: 0 during warm-up, and else 1.
    """

    gammas: th.Tensor
    head_weights: th.Tensor
    clip_range_vf: th.Tensor
    policy_weight: th.Tensor
    clip_range: th.Tensor
    ent_coef: th.Tensor
    vf_coef: th.Tensor
    entropy_floor: th.Tensor
    target_entropy: th.Tensor
    target_std: th.Tensor
    max_grad_norm: th.Tensor
    world_model_coef: th.Tensor
    q_coef: th.Tensor
    critic_coef: th.Tensor
    next_latent_coef: th.Tensor
    trace_decay: th.Tensor
    target_update_rate: th.Tensor
    distillation_coef: th.Tensor

    @classmethod
    def create(cls, device: th.device) -> Self:
        shapes = dict.fromkeys(("gammas", "head_weights", "clip_range_vf"), (HEAD_COUNT,))
        return cls(*(th.zeros(shapes.get(field.name, ()), device=device) for field in fields(cls)))

    def fill(
        self, config: IterationConfig, policy_weight: float, exploration_weight: float, value_stds: th.Tensor
    ) -> None:
        """In place, since compiled graphs hold these tensors."""
        self.gammas.copy_(th.tensor(config.gammas))
        self.head_weights.copy_(th.tensor([exploration_weight, 1 - exploration_weight]))
        self.clip_range_vf.copy_((config.clip_range_vf or 0.0) / value_stds)
        self.policy_weight.fill_(policy_weight)
        for field in fields(self)[4:]:
            getattr(self, field.name).fill_(getattr(config, field.name) or 0.0)
