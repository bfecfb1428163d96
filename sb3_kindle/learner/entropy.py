"""The temperatures of the entropy bonus, and the entropy floor."""

import torch as th

from sb3_kindle.learner.coefficients import Coefficients, LossOptions
from sb3_kindle.models.actions import ActionStats
from sb3_kindle.models.adapter import EnvAdapter
from sb3_kindle.models.heads import HEAD_COUNT, average_by_head

# Below this, softmax(Q / temperature) is greedy anyway, and the temperature would take long to rise again.
MIN_TEMPERATURE = 1e-3
# The weight of the loss that replaces the policy's under the entropy floor.
FLOOR_WEIGHT = 0.1


def get_temperatures(adapter: EnvAdapter, coefficients: Coefficients, options: LossOptions) -> th.Tensor:
    """Each head's coefficient on its entropy, in standard deviations of its advantages."""
    if options.tunes_temperature:
        return adapter.log_temperature.detach().exp()
    return coefficients.ent_coef.expand(HEAD_COUNT)


def compute_temperature_loss(
    adapter: EnvAdapter, stats: ActionStats, entropy: th.Tensor, head_masks: th.Tensor, coefficients: Coefficients
) -> th.Tensor:
    """``Σ over heads of ln temperature · mean (H − target)``, which raises a temperature while H is too low."""
    fraction = coefficients.target_std if stats.max_entropy is None else coefficients.target_entropy
    surplus = entropy.detach() - adapter.actions.compute_entropy_at(stats, fraction)
    return (adapter.log_temperature * average_by_head(surplus, head_masks)).sum()


def apply_entropy_floor(losses: th.Tensor, stats: ActionStats, head_masks: th.Tensor, floor: th.Tensor) -> th.Tensor:
    """The ``losses (B,)``; but for a head whose mean entropy is under the floor, minus the mean log-probability.

    The entropy's own gradient vanishes as a policy becomes certain. That of the log-probabilities does not. Continuous
    actions need no such term, since their σ cannot go below its floor.
    """
    if stats.max_entropy is None or stats.log_coverage is None:
        return losses
    margins = average_by_head(stats.entropy.detach() - floor * stats.max_entropy, head_masks)
    is_above = (head_masks * margins).sum(1) >= 0
    return losses.where(is_above, -FLOOR_WEIGHT * stats.log_coverage)
