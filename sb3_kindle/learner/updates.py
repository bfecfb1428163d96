"""Binds each loss to the networks that it trains, and runs it in its fastest form."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch as th

from sb3_kindle.accelerate import Accelerator, restored
from sb3_kindle.config import IterationConfig
from sb3_kindle.data.batch import Batch
from sb3_kindle.learner.coefficients import Coefficients, LossOptions
from sb3_kindle.learner.credit_loss import CreditBatch, credit_loss, cut_windows
from sb3_kindle.learner.ppo_loss import TrainingBatch, compute_ppo_loss
from sb3_kindle.learner.replay import ReplayBatch
from sb3_kindle.learner.replay_loss import compute_replay_loss
from sb3_kindle.learner.retention import compute_distillation_loss
from sb3_kindle.models.gradient_step import GradientStep, Loss
from sb3_kindle.models.optimizer import FlatAdam
from sb3_kindle.models.world_model_loss import Transitions, world_model_loss
from sb3_kindle.policies import KindlePolicy

PPO_GROUPS = ("input", "encoder", "policy", "output", "value", "temperature", "extra")
# The parameter groups that each loss trains.
TRAINED_GROUPS = {
    "ppo": PPO_GROUPS,
    "joint": (*PPO_GROUPS, "world_model", "outcomes", "critic"),
    "world_model": ("encoder", "world_model"),
    "distillation": ("encoder", "world_model", "policy"),
    "credit": ("credit",),
}
# These losses run an env's adapter.
PER_ENV_LOSSES = ("ppo", "joint")


def _compute_joint_loss(
    policy: KindlePolicy,
    coefficients: Coefficients,
    options: LossOptions,
    steps: TrainingBatch,
    replayed: ReplayBatch,
    rows: th.Tensor,
) -> Loss:
    """Fresh and replayed steps in one update, so that their relative weights hold under Adam."""
    fresh = compute_ppo_loss(policy, coefficients, options, steps, rows)
    old = compute_replay_loss(policy, coefficients, options, replayed)
    return Loss(fresh.value + old.value, fresh.statistics | old.statistics)


def _compute_world_model_loss(policy: KindlePolicy, transitions: Transitions, rows: th.Tensor) -> Loss:
    batch = transitions.take(rows)
    return world_model_loss(policy.encoder, policy.world_model, policy.encoder(batch.tokens), batch)


def _compute_credit_loss(policy: KindlePolicy, horizon: int, steps: CreditBatch, rows: th.Tensor) -> Loss:
    return credit_loss(policy.credit_assigner, cut_windows(steps, rows, horizon))


class Updates:
    """The gradient steps and their compiled forms. Nothing here needs saving."""

    config: IterationConfig

    def __init__(self, policy: KindlePolicy) -> None:
        self.policy = policy
        self.accelerator = Accelerator()
        self.coefficients = Coefficients.create(policy.device)
        self._steps: dict[tuple[Any, ...], GradientStep] = {}
        self._used: dict[str, GradientStep] = {}
        self._adam_constants: set[tuple[Any, ...]] = set()

    def move_optimizer_state(self) -> None:
        """Move the optimiser's state to the device of the weights."""
        optimizer = self.policy.optimizer
        if isinstance(optimizer, FlatAdam):
            optimizer.sync()
        else:
            optimizer.load_state_dict(optimizer.state_dict())

    def plan(self, compile_setting: bool | str, rollouts_left: int) -> None:
        """Before a rollout: tell the accelerator how much work is left."""
        optimizer = self.policy.optimizer
        if any("name" not in group for group in optimizer.param_groups):
            raise ValueError("policy.optimizer cannot be replaced. Use policy_kwargs=dict(optimizer_class=...).")
        if isinstance(optimizer, FlatAdam):
            optimizer.sync()
        fields = self.policy.adapter().observations.layout.fields
        self.accelerator.setting = isinstance(optimizer, FlatAdam) and compile_setting
        self.accelerator.overhead_matters = not any(field.is_picture for field in fields)
        self.accelerator.rollouts_left = rollouts_left

    def configure(
        self, config: IterationConfig, encoder_rate: float, policy_weight: float, exploration_weight: float
    ) -> None:
        """Set the rates and coefficients of the coming updates, and reset their statistics."""
        self.config = config
        optimizer = self.policy.optimizer
        fractions = dict.fromkeys(("policy", "output", "value"), config.policy_rate_fraction)
        fractions["credit"] = config.credit_rate_fraction
        fractions["temperature"] = config.temperature_rate_factor
        fractions["encoder"] = encoder_rate
        # During warm-up no policy gradient offsets what the other losses do to a pretrained policy's inputs.
        if policy_weight == 0 and self.policy.adapter().observations.has_fixed_scaling:
            fractions |= dict.fromkeys(("input", "encoder"), 0.0)
        for group in optimizer.param_groups:
            group["lr"] = config.learning_rate * fractions.get(group["name"], 1.0)
        if isinstance(optimizer, FlatAdam):
            optimizer.sync()
            constants = {(group["name"], *group["betas"], group["eps"]) for group in optimizer.param_groups}
            if not self._adam_constants <= constants:  # a new env only adds groups
                self.accelerator.forget()
            self._adam_constants = constants
        self.coefficients.fill(config, policy_weight, exploration_weight, self.policy.adapter().values.returns.std)
        self._used = {}

    def compute_approx_kl(self, steps: TrainingBatch, rows: th.Tensor) -> float:
        loss = compute_ppo_loss(self.policy, self.coefficients, LossOptions.read(self.config), steps, rows)
        return float(loss.statistics["approx_kl"])

    def get_step(self, name: str) -> GradientStep:
        """The step for a loss, as it is configured now."""
        policy = self.policy
        optimizer = policy.optimizer
        options = LossOptions.read(self.config)
        losses: dict[str, Callable[..., Loss]] = {
            "ppo": partial(compute_ppo_loss, policy, self.coefficients, options),
            "joint": partial(_compute_joint_loss, policy, self.coefficients, options),
            "world_model": partial(_compute_world_model_loss, policy),
            "distillation": partial(compute_distillation_loss, policy, self.coefficients),
            "credit": partial(_compute_credit_loss, policy, self.config.credit_horizon),
        }
        variant = (
            (policy.active, options) if name in PER_ENV_LOSSES else name == "credit" and self.config.credit_horizon
        )
        key = (name, optimizer, policy.encoder, policy.world_model, variant)
        if key not in self._steps:
            trained = set(TRAINED_GROUPS[name]) - (set() if options.has_critic else {"critic"})
            groups = [
                index
                for index, group in enumerate(optimizer.param_groups)
                if group["name"] in trained and group.get("env", policy.active) == policy.active
            ]
            max_grad_norm = self.coefficients.max_grad_norm
            self._steps[key] = GradientStep(losses[name], optimizer, groups, max_grad_norm, clip_groups=name == "joint")
        return self._steps[key]

    def get_compiled_step(self, name: str, *examples: Batch | th.Tensor, calls: float) -> Callable[..., Any]:
        """The step for a loss, for arguments of these shapes. It takes each batch as its ``tensors()``.

        :param calls: How often each iteration will call it.
        """
        policy = self.policy
        step = self.get_step(name)
        self._used[name] = step
        step.totals.zero_()
        modules = [module for module in policy.children() if module is not policy.adapters]
        modules += [policy.adapter()] if name in PER_ENV_LOSSES else []

        def run(*tensors: th.Tensor) -> tuple[()]:
            rest = iter(tensors)
            return step(*(part.with_tensors(rest) if isinstance(part, Batch) else next(rest) for part in examples))

        tensors = [tensor for part in examples for tensor in (part.tensors() if isinstance(part, Batch) else [part])]
        return self.accelerator.pick(step, run, tensors, modules, calls, [*self.get_learned_tensors(), step.totals])

    def get_statistics(self) -> dict[str, float]:
        """The means of the losses' statistics since :meth:`configure`."""
        reports = {name: step.report() for name, step in self._used.items()}
        statistics: dict[str, float] = {}
        for name in ("world_model", "credit", "ppo", "joint"):
            statistics |= reports.get(name, {})
        if reports.get("joint"):
            step_rms = float(self.policy.adapter().observations.latent_step_rms)
            statistics["loss_replay"] = statistics["prediction"] * step_rms**2
        return {name: value for name, value in statistics.items() if name not in ("prediction", "calls")}

    def get_learned_tensors(self) -> list[th.Tensor]:
        """The weights, with the critic's target copy, and the optimiser's state."""
        optimizer = self.policy.optimizer
        targets = list(self.policy.adapter().critic.target.parameters())
        if isinstance(optimizer, FlatAdam):
            return [*targets, *(tensor for block in optimizer.blocks for tensor in block)]
        moments = [value for state in optimizer.state.values() for value in state.values() if th.is_tensor(value)]
        return [*self.policy.parameters(), *moments]

    @contextmanager
    def rollback_on_divergence(self, statistics: dict[str, float], step_count: int) -> Iterator[None]:
        """Put the policy in training mode. If the block is interrupted or diverges, the weights are as they were.

        :param statistics: Where the block leaves its own, which must be finite too.
        """
        policy = self.policy
        optimizer = policy.optimizer
        known_moments = set(optimizer.state)
        return_scales = [*policy.adapter().values.buffers(), *policy.adapter().critic.buffers()]
        policy.set_training_mode(True)
        with th.no_grad(), restored([*self.get_learned_tensors(), *return_scales], only_on_error=True):
            yield
            sums = th.stack([tensor.sum().to(policy.device) for tensor in self.get_learned_tensors()])
            checked = statistics | {"weights": float(sums.sum())}
            broken = [name for name, value in checked.items() if not math.isfinite(value)]
            if broken:
                for parameter in set(optimizer.state) - known_moments:
                    del optimizer.state[parameter]
                raise ValueError(
                    f"The update at step {step_count} diverged: {', '.join(broken)} not finite. The weights from "
                    f"before it are kept and can be saved. "
                    f"Try less than learning_rate={self.config.learning_rate:g}."
                )
        policy.set_training_mode(False)
        if isinstance(optimizer, FlatAdam):
            optimizer.drop_denormals()
