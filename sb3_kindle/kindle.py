"""Kindle as a Stable-Baselines3 algorithm."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_kindle import checks
from sb3_kindle.arrays import as_numpy
from sb3_kindle.collect import sb3_buffer
from sb3_kindle.collect.evaluation import find_evaluated_task
from sb3_kindle.collect.loop import collect
from sb3_kindle.collect.masks import masks_of_evaluation
from sb3_kindle.collect.recorder import Recorder
from sb3_kindle.config import CircuitConfig
from sb3_kindle.diagnostics import vitals
from sb3_kindle.export import export_actor
from sb3_kindle.lazy import Lazy, LazyDict
from sb3_kindle.lifelong import EnvLike, LifelongAlgorithm
from sb3_kindle.models.allocation import is_allocation_failure
from sb3_kindle.policies import CnnPolicy, KindlePolicy, MlpPolicy, MultiInputPolicy
from sb3_kindle.settings import faster_device, keywords_of


class Kindle(LifelongAlgorithm):
    """An agent that learns from a cold start, from four drives of its own, in one life across many envs.

    It takes every keyword of SB3's PPO and A2C; the manual lists where they act differently. Settings may also be
    assigned later, or given to ``load``. Those that are left as None follow from the env's spaces; see ``defaults.py``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``. RecurrentPPO's names for them, such
        as ``"MlpLstmPolicy"``, switch ``recurrent`` on.
    :param env: An id, a Gymnasium env or vector env, or a VecEnv.
    :param learning_rate: Of encoder and world model. Policy and value learn at 0.5×, the credit assigner at 0.3×.
    :param ent_coef: By default each head has a temperature that is tuned to a target entropy. A number replaces it.
    :param surprise_weight: Of the world model's unexpected error.
    :param novelty_weight: Of seldom-seen states.
    :param homeostatic_weight: Of keeping the homeostatic variables in their bands.
    :param order_weight: Of settling down.
    :param extrinsic_weight: Of the env's reward, whose scale does not matter. At 0, nothing learned depends on it.
    :param exploration_fraction: The fraction of the episodes that the exploration head plays, while the env's reward is
        on. ``"auto"`` gives most of them to the head with the higher return.
    :param exploration_gamma: That head's discount then. The task head's is ``gamma``.
    :param homeostasis: ``"auto"`` for the env's own variables or the stock table's, a list of variables, or ``[]``.
    :param recurrent: Give the policy a memory of its episode. ``predict`` then takes and returns a state.
    :param privileged_keys: Keys of a Dict observation that the critic reads and the actor does not. By default the
        env's attribute of that name, if it has one.
    :param use_credit: Whether the credit assigner moves rewards back to the actions that caused them.
    :param credit_horizon: How many steps it looks back over, the rewarded one included.
    :param credit_lambda: GAE's λ at a step that has been credited with more than the usual TD error.
    :param replay_ratio: Old samples that are replayed, as a share of the samples in the policy's updates.
    :param q_coef: How strongly the policy follows a critic that learns from those samples. At 0 there is no critic.
    :param world_model_coef: The weight of the world model's losses.
    :param buffer_size: Steps in the experience buffer. By default 250,000, or what fits in 1 GiB.
    :param warmup_steps: Steps in each new env, in whole rollouts, during which the value learns and the policy waits.
    :param entropy_floor: A share of the largest possible entropy; for continuous actions, the least σ as a share of
        half their range.
    :param learn_reward_weights: Slowly shift weight among the four drives, towards those that serve homeostatic health
        and the env's reward.
    :param compile: Compile the update, and use CUDA graphs on a GPU. ``"auto"`` does so when the run repays it.
    :param preset: ``"small"``, or ``"large"`` for wider layers and more updates, which want a GPU.
    :param learner_kwargs: Rarer settings of the learner; see ``LearnerConfig``.
    :param circuit_kwargs: Rarer settings of the circuit, and drives of your own; see ``CircuitConfig``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MlpLstmPolicy": MlpPolicy,
        "CnnLstmPolicy": CnnPolicy,
        "MultiInputLstmPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[KindlePolicy],
        env: EnvLike | None,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        use_rms_prop: bool = False,
        rms_prop_eps: float = 1e-5,
        surprise_weight: float = CircuitConfig.surprise_weight,
        novelty_weight: float = CircuitConfig.novelty_weight,
        homeostatic_weight: float = CircuitConfig.homeostatic_weight,
        order_weight: float = CircuitConfig.order_weight,
        extrinsic_weight: float = 0.0,
        exploration_fraction: float | str = "auto",
        exploration_gamma: float = 0.95,
        homeostasis: Any = "auto",
        recurrent: bool = False,
        privileged_keys: Sequence[str] | None = None,
        use_credit: bool = True,
        credit_horizon: int = 64,
        credit_lambda: float = 0.5,
        replay_ratio: float | None = None,
        q_coef: float | None = None,
        world_model_coef: float = 1.0,
        buffer_size: int | None = None,
        warmup_steps: int = 256,
        entropy_floor: float = 0.05,
        learn_reward_weights: bool = False,
        compile: bool | str = "auto",
        preset: str = "small",
        learner_kwargs: dict[str, Any] | None = None,
        circuit_kwargs: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        checks.known_keys("Kindle", unknown, keywords_of(Kindle, LifelongAlgorithm))
        if isinstance(policy, str):
            checks.choice("policy", policy, self.policy_aliases)
            recurrent = "Lstm" in policy or recurrent
        # OnPolicyAlgorithm's own constructor only copies keywords to attributes. _setup_model checks them.
        BaseAlgorithm.__init__(self, policy, None, learning_rate or 0.0, verbose=verbose, device=device)
        self.learning_rate = learning_rate
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.ent_coef = ent_coef
        self.vf_coef = vf_coef
        self.max_grad_norm = max_grad_norm
        self.use_sde = use_sde
        self.sde_sample_freq = sde_sample_freq
        self.rollout_buffer_class = rollout_buffer_class
        self.rollout_buffer_kwargs = rollout_buffer_kwargs or {}
        self.target_kl = target_kl
        self.stats_window_size = stats_window_size
        self.tensorboard_log = tensorboard_log
        self.policy_kwargs = policy_kwargs or {}
        self.seed = seed
        self.use_rms_prop = use_rms_prop
        self.rms_prop_eps = rms_prop_eps
        self.surprise_weight = surprise_weight
        self.novelty_weight = novelty_weight
        self.homeostatic_weight = homeostatic_weight
        self.order_weight = order_weight
        self.extrinsic_weight = extrinsic_weight
        self.exploration_fraction = exploration_fraction
        self.exploration_gamma = exploration_gamma
        self.homeostasis = homeostasis
        self.recurrent = recurrent
        self.privileged_keys = privileged_keys
        self.use_credit = use_credit
        self.credit_horizon = credit_horizon
        self.credit_lambda = credit_lambda
        self.replay_ratio = replay_ratio
        self.q_coef = q_coef
        self.world_model_coef = world_model_coef
        self.buffer_size = buffer_size
        self.warmup_steps = warmup_steps
        self.entropy_floor = entropy_floor
        self.learn_reward_weights = learn_reward_weights
        self.compile = compile
        self.preset = preset
        self.learner_kwargs = learner_kwargs
        self.circuit_kwargs = circuit_kwargs
        self._init_life(env, device)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "Kindle",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Live for ``total_timesteps`` more steps, rounded up to whole rollouts."""
        total_timesteps = checks.integer("total_timesteps", total_timesteps, 0)
        if self.env is None:
            raise ValueError("The model has no env. Load it with env=..., or call set_env or switch_env.")
        if self.tasks.current.spec.normalised and self.get_vec_normalize_env() is None:
            raise ValueError(
                f"{self.tasks.current.name} was learned under a VecNormalize, and this env has none. Wrap it with "
                "VecNormalize.load(path, env), or learn its raw observations anew with switch_env(env, name=...)."
            )
        resets = reset_num_timesteps or self._last_obs is None
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if resets:
            self._begin_episodes()
        iteration = 0
        callback.on_training_start(LazyDict(locals()), globals())
        while self.num_timesteps < total_timesteps:
            with self._memory_advice(f"n_steps={self.n_steps} or the number of envs, {self.n_envs}"):
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                    break
            iteration += 1
            # SB3 logs before it trains, which would lose the last update's values.
            with self._memory_advice(f"batch_size={self.batch_size}"):
                self.train()
            if log_interval is not None and iteration % log_interval == 0:
                self.dump_logs(iteration)
        callback.on_training_end()
        return self

    @contextmanager
    def _memory_advice(self, setting: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_allocation_failure(error):
                raise
            buffer_bytes = sum(len(task.buffer) * task.buffer.row_bytes for task in self.tasks)
            raise th.OutOfMemoryError(
                f"{self.device} ran out of memory. Lower {setting}. Lowering buffer_size frees up to "
                f"{buffer_bytes / 2**30:.1f} GiB. If JAX shares the GPU, set XLA_PYTHON_CLIENT_PREALLOCATE=false."
            ) from error

    def _begin_episodes(self) -> None:
        assert self._reader is not None
        self._reader.begin(self._last_obs)
        self._last_legal, self._unbroken = self._reader.legal_actions(), False
        self._array_kind = self._reader.array_kind
        if self._chooses_device and self._array_kind:  # only a reset shows where the env's arrays are
            self._move_to(faster_device(self))

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Collect and evaluate one rollout. Steps of a rollout that is cut short are not learned from."""
        self._rollout = None
        callback.on_rollout_start()
        self._apply_settings()
        reader = self._reader
        assert reader is not None
        if self._last_obs is None:
            self._last_obs = reader.env.reset()  # type: ignore[assignment]
            self._begin_episodes()
        self._renew_rollout_buffer()
        learner, task = self.learner, self.tasks.current
        if not self._announced:
            self._announced, message = True, f"Kindle in {task.name} is driven by {task.circuit.describe()}."
            print(message, file=sys.stdout if self.verbose else sys.stderr)
        if not self._unbroken:
            self._last_episode_starts = np.ones(self.n_envs, bool)
        self._unbroken = False
        self.policy.set_training_mode(False)
        self.policy.update_parameter_groups()
        if task.steps == 0:
            self.policy.fix_scaling_if_pretrained()
        rollouts_left = math.ceil((self._total_timesteps - self.num_timesteps) / (self.n_steps * self.n_envs))
        learner.updates.plan(self.compile, rollouts_left)

        recorder = Recorder(task, self.n_steps, self.n_envs, like=reader.example_array)
        custom = self.rollout_buffer_class is not None
        sb3_buffer.begin(self.rollout_buffer, reader.layout, recorder, custom)
        if not (is_full := collect(self, learner, reader, recorder, callback)):
            return is_full is None
        self._apply_settings(needs=False)
        self._current_progress_remaining = max(1 - self.num_timesteps / max(self._total_timesteps, 1), 0.0)
        self._rollout = rollout = learner.process_rollout(recorder.trajectory(), self.read_config())
        self._unbroken = True
        self.last_steps = vitals.StepTable(self.num_timesteps, as_numpy(recorder.valid), rollout.per_step)
        sb3_buffer.fill(self.rollout_buffer, reader.layout, task.adapter.actions, recorder, rollout, custom)
        last = reader.layout.join([field[-1] for field in recorder.observations])
        predict_values = partial(self.policy.predict_values, last, learner.state.memory, recorder.heads[-1])
        callback.locals["values"] = Lazy(th.no_grad()(predict_values))
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update every network from the rollout that was just collected."""
        rollout, self._rollout = self._rollout, None
        if rollout is None:
            return
        rollout.targets = sb3_buffer.read_targets(self.rollout_buffer, rollout.targets)
        self.policy.update_parameter_groups()  # a callback may have changed layers during the rollout
        statistics = self.learner.update(rollout)
        self._n_updates += int(statistics.pop("epochs", 0))
        vitals.record(self.logger, self.learner, rollout, statistics)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def diagnostics(self) -> dict[str, Any]:
        """The latest value of every diagnostic, ready for JSON. One that has not been measured yet is 0."""
        return vitals.diagnostics(self.learner)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        env: int | str | None = None,
        head: str = "auto",
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Actions for one observation or a batch. It changes nothing that training depends on.

        :param state: With memory, what the last call returned; None at first. ``episode_start`` clears an env's part.
        :param action_masks: True for each legal action, as in sb3-contrib. Under ``evaluate_policy`` and the zoo's
            scripts, they are taken from the env that is being evaluated.
        :param env: The name or position of any env of this life. By default it is the env that is being evaluated,
            under ``evaluate_policy`` and the zoo's scripts, and otherwise the current one.
        :param head: ``"task"``, ``"exploration"``, or ``"auto"`` for the one that has had the higher return there.
        """
        number = None if env is None else self.tasks.named(env).number
        if env is None and episode_start is not None:
            number = find_evaluated_task(self.tasks)
        if action_masks is None and episode_start is not None:
            action_masks = masks_of_evaluation(episode_start)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks, number, head)

    def export(self, path: str | os.PathLike[str], env: int | str | VecEnv | None = None, head: str = "auto") -> None:
        """Write the deterministic actor, from raw observations to the env's actions, as ``.pt2`` or ``.onnx``.

        :param env: The name or position of any env of this life; by default the current one. A ``VecEnv`` also brings
            its ``VecNormalize`` and ``VecFrameStack``, which the model has only of the env that it is in.
        :param head: As in :meth:`predict`.
        """
        export_actor(self.tasks, self.env, path, env, head)
