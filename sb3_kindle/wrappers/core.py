"""From an env's steps to their rewards, whichever API the env has."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_kindle import checks
from sb3_kindle.accelerate import CAPTURE_CALLS
from sb3_kindle.arrays import as_numpy, beside, cast, copied, device_of, library_of, to_device, zeros_beside
from sb3_kindle.checkpoint.migrate import migrate_wrapper
from sb3_kindle.circuit import HomeostaticVariable, RewardCircuit, Steps
from sb3_kindle.circuit.env_reference import copy_sharing_envs
from sb3_kindle.circuit.visits import EpisodeVisits
from sb3_kindle.collect.access import AnyEnv
from sb3_kindle.collect.needs import find_variables
from sb3_kindle.collect.single_step import select_inner_variables
from sb3_kindle.config import WRAPPER_COMPILE_CALLS, WRAPPER_LATENT_DIM, CircuitConfig
from sb3_kindle.layout import Arrays, Layout
from sb3_kindle.wrappers.algorithm import Algorithm
from sb3_kindle.wrappers.late_checks import LateChecks
from sb3_kindle.wrappers.predictor import Predictor, WorldLearner
from sb3_kindle.wrappers.settings import FIXED, WrapperSettings

# Diagnostics are means over about this many transitions.
RECENT_STEPS = 1000


class RewardCore:
    """A circuit and, if a drive needs one, a world model, fed one step of ``n_envs`` envs at a time.

    Every array that it is given starts with the axis of envs. If they are tensors, it computes on their device, and
    waits for that only while it is frozen. Filler steps then count among its ``steps``.

    :param env: The one whose observations are the raw ones.
    :param raw_space: The observation space beneath any stacking, which the circuit reads. The world model reads
        ``observation_space``.
    """

    def __init__(
        self,
        settings: WrapperSettings,
        env: AnyEnv,
        observation_space: spaces.Space,
        raw_space: spaces.Space,
        action_space: spaces.Space,
        n_envs: int,
    ) -> None:
        self.settings, self.n_envs, self.steps = settings, n_envs, 0
        #: None until the wrapper has seen, or been told, which algorithm it trains.
        self.algorithm: Algorithm | None = None
        #: Whether it has loaded a state.
        self.restored = False
        self.layout, pretrained = Layout(observation_space), settings.model
        self._env, self._raw_space, self._action_space = env, raw_space, action_space
        self._transposed = pretrained.transposed_fields(self.layout, raw_space, action_space) if pretrained else []
        self._variables = find_variables(settings.needs, env)
        self._takes_seed = settings.seed is None
        self._build(settings.seed)
        self._shapes = [(field.key, field.shape) for field in self.circuit.layout.fields]
        self._action_shape = (n_envs, *(action_space.shape or ()))
        self._action_dtype = np.float32 if isinstance(action_space, spaces.Box) else np.int64
        self._recent: deque[np.ndarray] = deque(maxlen=max(RECENT_STEPS // n_envs, 1))
        # Where the running episodes stand. That belongs to the env, so it is neither saved nor frozen.
        self._before: Arrays | None = None
        self._first = np.ones(n_envs, bool)
        self._frozen_visits, self._frozen_calls = EpisodeVisits(), 0
        self.late_checks = LateChecks()

    @property
    def keys(self) -> list[str]:
        """The rows of the table that :meth:`compute_rewards` returns, under the names that they have in ``info``."""
        return [*self.circuit.keys, "reward_extrinsic", "reward_intrinsic"]

    @property
    def inner_variables(self) -> list[HomeostaticVariable]:
        """The variables whose values a stepper has to add to each ``info``."""
        return select_inner_variables(self._variables) if isinstance(self.settings.needs, str) else []

    def _config(self, settings: WrapperSettings) -> CircuitConfig:
        return settings.circuit_config(self.algorithm.gamma if self.algorithm else None)

    @th.inference_mode(False)  # its networks must be able to learn, wherever it is built
    def _build(self, seed: int | None) -> None:
        self._circuit_seed, network_seed = np.random.SeedSequence(seed).spawn(2)
        self._seed, self._network_seed = seed, int(network_seed.generate_state(1)[0])
        self._make_circuit(th.device("cpu"), self.settings.model.circuit if self.settings.model else None)
        self.learner: WorldLearner | None = None
        self._add_learner_if_needed()

    @th.inference_mode(False)
    def _make_circuit(self, device: th.device, earlier: RewardCircuit | None) -> None:
        pretrained = self.settings.model
        learned = pretrained.predictor.observations.layout if pretrained else self.layout
        self.circuit = RewardCircuit(
            self._raw_space,
            self._variables,
            self._config(self.settings),
            n_envs=self.n_envs,
            latent_dim=pretrained.predictor.encoder.latent_dim if pretrained else WRAPPER_LATENT_DIM,
            seed=self._circuit_seed,
            device=device,
            agent_spaces=(learned.space, self._action_space),
        )
        if earlier:
            self.circuit.load_state_dict(earlier.state_dict())

    @th.inference_mode(False)
    def _add_learner_if_needed(self) -> None:
        if self.learner is None and (self.circuit.config.surprise_weight or self.circuit.counts_latents):
            pretrained = self.settings.model
            newborn = partial(Predictor.newborn, self.layout.space, self._action_space, self._network_seed)
            self.learner = WorldLearner(deepcopy(pretrained.predictor) if pretrained else newborn())

    def configure(self, name: str, value: Any) -> None:
        """Go on with another value of one of the wrapper's keywords. If it is refused, nothing changes."""
        if name in FIXED:
            raise ValueError(f"{name} cannot change once the wrapper is built. Create a new wrapper for that.")
        settings, keys = replace(self.settings, **{name: value}), self.keys
        variables = find_variables(settings.needs, self._env) if name == "homeostasis" else self._variables
        self.circuit.configure(self._config(settings), variables)
        self.settings, self._variables = settings, variables
        self._add_learner_if_needed()
        if self.keys != keys:
            self._recent.clear()

    def offer_seed(self, seed: int | None) -> None:
        """Start again from the env's seed, unless the user gave one or there is already something to lose."""
        if self._takes_seed and seed is not None and seed != self._seed:
            self._build(int(seed))

    def follow(self, algorithm: Algorithm) -> None:
        """Take from the algorithm what the user has left open."""
        if algorithm == self.algorithm:
            return
        self.algorithm = algorithm
        self.circuit.configure(self._config(self.settings), self._variables)
        if self._seed is None and algorithm.seed is not None and not (self.restored or self.settings.model):
            if not self._takes_seed:
                warnings.warn(
                    "The reward wrapper was stepped before it had a seed, so the algorithm's seed does not make this "
                    "run repeatable. Give the wrapper seed=...",
                    stacklevel=1,
                )
            self.offer_seed(algorithm.seed)

    def begin(self, observation: Arrays, mask: np.ndarray | None = None) -> None:
        """Take note of a reset, of all envs or of those in a mask."""
        self._before = None
        if (device := device_of(observation[0])) and device != self.circuit.device:
            self._make_circuit(device, self.circuit)  # for the networks of added drives
        if not self.settings.passthrough:
            self._before = self._as_learned(self._checked(observation))
        self._first = np.ones(self.n_envs, bool) if mask is None else beside(mask, self._first) | mask

    def _checked(self, observation: Arrays, actions: Any = None, rewards: Any = None, needs: Any = None) -> Arrays:
        """A copy of the observation. Bad tensors may be refused only at a later step, so the copy is cleaned."""
        refuse = partial(self._refuse, self.steps, observation, actions, rewards, needs)
        if isinstance(observation[0], np.ndarray):
            refuse()
            return copied(observation)
        cleaned = self.layout.cleaned(observation)
        others = [part for part in (actions, rewards, needs) if part is not None]
        self.late_checks.add([*observation, *others], [*cleaned, *(part.nan_to_num() for part in others)], refuse)
        return cleaned

    def _refuse(self, step: int, observation: Arrays, actions: Any, rewards: Any, needs: Any) -> None:
        self.layout.check_values(observation, step)
        if actions is not None:
            checks.finite("action", actions, step)
            if rewards is not None:
                checks.finite("reward", rewards, step)
            self.circuit.read_needs.check(needs, step)

    def pass_over(self) -> None:
        """Take note of a step that is not paid, so that no transition is made up across it."""
        self._before = None

    def compute_rewards(
        self,
        actions: Any,
        arrival: Arrays,
        raw: Arrays,
        env_rewards: Any,
        terminated: np.ndarray,
        valid: np.ndarray,
        infos: Sequence[Mapping[str, Any]],
        observed: np.ndarray | bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The reward of one step, shape ``(N,)``, and its parts, shape ``(len(keys), N)``.

        :param arrival: The true next observation, also where the env has already reset.
        :param raw: The same beneath any stacking, which tensors never have.
        :param valid: False for a filler step, which earns and teaches nothing, and leads to an episode's start.
        :param observed: False where ``arrival`` is a stand-in, which the world model must not see.
        :raises ValueError: For NaN or infinity, before any statistic or weight is touched.
        """
        circuit, extrinsic_weight, frozen = self.circuit, self.circuit.config.extrinsic_weight, self.settings.frozen
        before, self._before = self._before, None
        actions = beside(valid, cast(actions, self._action_dtype)).reshape(self._action_shape)
        table = zeros_beside(valid, (len(circuit.keys) + 2, self.n_envs))
        drive_rows, extrinsic, intrinsic = table[:-2], table[-2], table[-1]
        extrinsic[:] = env_rewards
        needs = circuit.read_needs(raw, infos, valid)
        arrival = self._checked(arrival, actions, extrinsic if extrinsic_weight else None, needs)
        if device := device_of(valid):
            valid, raw, actions = valid & self.late_checks.all_good, arrival, actions.nan_to_num(0.0, 0.0, 0.0)

        after = self._as_learned(arrival)
        error = expected_error = zeros_beside(valid, (1, self.n_envs))
        latent = None
        if self.learner:
            seen = self.learner.predict(before or after, actions, after, self._compile_setting(device))
            latent = cast(seen.next_latents[None], np.float64) if circuit.counts_latents else None
            # After a step that was refused or passed over, it is not known what this one started from.
            if before:
                error, expected_error = seen.error[None], seen.expected_error[None]
            if observed is not True:
                error, expected_error = error * observed, expected_error * observed
        steps = Steps(
            observation=circuit.layout.join([array[None] for array in raw]),
            action=actions[None],
            first=beside(valid, self._first)[None],
            terminated=terminated[None],
            valid=valid[None],
            needs=needs[None],
            error=error,
            expected_error=expected_error,
            latent=latent,
            frozen=frozen,
            observed=None if isinstance(observed, bool) else observed[None],
        )
        if circuit.has_added_drives:
            steps.before, steps.after = self._as_tensors(before or after), self._as_tensors(after)
        if frozen:
            steps = steps.on_host()
            self._expect_repeats(steps)
        rewards = circuit.compute_rewards(steps)
        drive_rows[:], intrinsic[:] = beside(table, rewards.raw[:, 0]), beside(table, rewards.total[0])
        self._before, self._first, self._takes_seed = after, ~valid, False
        if not frozen:
            rows = valid if device or np.count_nonzero(valid) < self.n_envs else None
            self._recent.append(table.where(valid, th.nan) if device else table[:, valid])
            self.steps += self._recent[-1].shape[1]
            if self.learner and before:
                self.learner.learn(seen, after, rows if observed is True else valid & observed, self.steps)
        total = intrinsic + extrinsic_weight * extrinsic if extrinsic_weight else copied(intrinsic)
        return total.where(valid, 0.0) if device else total, table

    def _compile_setting(self, device: th.device | None) -> bool | str:
        """A wrapper knows of no end, so ``"auto"`` waits until compiling would have paid for itself."""
        self._frozen_calls += self.settings.frozen
        # A life that is resumed must change over at the same step as one that was not, or rounding would part them.
        calls = self._frozen_calls if self.settings.frozen else self.steps // self.n_envs
        enough = CAPTURE_CALLS if device and device.type == "cuda" else WRAPPER_COMPILE_CALLS
        return self.settings.compile if self.settings.compile is True or calls >= enough else False

    def _expect_repeats(self, steps: Steps) -> None:
        """A frozen world model would be surprised by one state for ever, so within an episode that fades as 1/√N."""
        if self.learner is None:
            return
        self.circuit.move_state(None)
        cells = self.circuit.views["digest"](steps.observation, steps).cells
        excess = np.maximum(steps.error - steps.expected_error, 0.0)
        steps.expected_error = steps.expected_error + excess * (1 - (1 + self._frozen_visits(cells, steps)) ** -0.5)

    def _as_learned(self, arrays: Arrays) -> Arrays:
        if not self._transposed:
            return arrays
        return [library_of(a).moveaxis(a, 3, 1) if n in self._transposed else a for n, a in enumerate(arrays)]

    def _as_tensors(self, arrays: Arrays) -> Any:
        return self.layout.join([to_device(array[None], self.circuit.device) for array in arrays])

    def _recent_table(self) -> np.ndarray:
        return np.hstack([np.zeros((len(self.keys), 0)), *map(as_numpy, self._recent)])

    def diagnostics(self) -> dict[str, Any]:
        # An env's reward that is not in use may be NaN, for which JSON has no word.
        finite_rows = [row[np.isfinite(row)] for row in self._recent_table()]
        means = {key: float(row.mean()) if len(row) else 0.0 for key, row in zip(self.keys, finite_rows, strict=True)}
        return {
            **means,
            "reward_mean": means["reward_intrinsic"] + self.circuit.config.extrinsic_weight * means["reward_extrinsic"],
            **(self.learner.readings if self.learner else {}),
            "life_steps": self.steps,
            "homeostatic_variables": [variable.name for variable in self.circuit.read_needs.variables],
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "shapes": self._shapes,
            "circuit": self.circuit.state_dict(),
            "learner": deepcopy(self.learner.state_dict()) if self.learner else None,
            "steps": self.steps,
            "recent": dict(zip(self.keys, self._recent_table(), strict=True)),
        }

    @th.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Settings and the number of envs stay as they are. If the state is refused, nothing changes."""
        state = migrate_wrapper(state)
        if state["shapes"] != self._shapes:
            raise ValueError(
                f"The saved state is of observations with the fields and shapes {state['shapes']}, and this env has "
                f"{self._shapes}. Load it into a wrapper of the env that it was saved from."
            )
        circuit, learner = copy_sharing_envs((self.circuit, self.learner))
        circuit.load_state_dict(state["circuit"])
        if learner and state["learner"]:
            learner.load_state_dict(state["learner"])
        self.circuit, self.learner, self.steps = circuit, learner, state["steps"]
        self.restored, self._takes_seed = True, False
        unmeasured = np.zeros_like(state["recent"]["reward_intrinsic"])
        table = np.array([state["recent"].get(key, unmeasured) for key in self.keys])
        self._recent.clear()
        self._recent.extend(np.hsplit(table, np.arange(self.n_envs, table.shape[1], self.n_envs)))
