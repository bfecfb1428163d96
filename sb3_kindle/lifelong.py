"""The base of ``Kindle``: one life across many envs, and across saving and loading."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_kindle import checks, settings
from sb3_kindle.arrays import Kind, as_numpy
from sb3_kindle.checkpoint import migrate
from sb3_kindle.checkpoint.archive import Location, open_verified, read_checkpoint, write_checkpoint
from sb3_kindle.checkpoint.env_pickling import EnvReferences, serialize_env_users
from sb3_kindle.checkpoint.state import pack, unpack
from sb3_kindle.collect import sb3_buffer
from sb3_kindle.collect.isaac import as_vector_env
from sb3_kindle.collect.needs import as_setting, find_variables
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.config import CHECKS, TASK, CircuitConfig, IterationConfig
from sb3_kindle.data.replay import check_memory
from sb3_kindle.defaults import derive_policy_kwargs, derive_settings
from sb3_kindle.diagnostics import vitals
from sb3_kindle.layout import Layout
from sb3_kindle.learner.learner import Learner
from sb3_kindle.learner.rollout import Rollout
from sb3_kindle.models.allocation import explain_allocation_failure
from sb3_kindle.policies import KindlePolicy
from sb3_kindle.settings import Setting
from sb3_kindle.tasks import Task, TaskSet, TaskSpec

type EnvLike = GymEnv | gym.vector.VectorEnv | str
# The settings that shape the networks, with their values in a file that lacks them.
STRUCTURAL_DEFAULTS: dict[str, Any] = dict.fromkeys(("recurrent", "use_sde", "use_rms_prop"), False)
STRUCTURAL_DEFAULTS |= {"privileged_keys": None, "preset": "small"}


class LifelongAlgorithm(OnPolicyAlgorithm):
    """Builds the learner, moves it from env to env, keeps it in line with the settings, and saves it."""

    learner: Learner
    homeostasis: Any

    learning_rate = Setting()
    n_steps = Setting()
    batch_size = Setting()
    n_epochs = Setting()
    gamma = Setting()
    gae_lambda = Setting()
    clip_range = Setting()
    clip_range_vf = Setting()
    normalize_advantage = Setting()
    ent_coef = Setting()
    vf_coef = Setting()
    max_grad_norm = Setting()
    sde_sample_freq = Setting()
    target_kl = Setting()
    stats_window_size = Setting()
    surprise_weight = Setting()
    novelty_weight = Setting()
    homeostatic_weight = Setting()
    order_weight = Setting()
    extrinsic_weight = Setting()
    exploration_fraction = Setting()
    exploration_gamma = Setting()
    use_credit = Setting()
    credit_horizon = Setting()
    credit_lambda = Setting()
    replay_ratio = Setting()
    q_coef = Setting()
    world_model_coef = Setting()
    buffer_size = Setting()
    warmup_steps = Setting()
    entropy_floor = Setting()
    learn_reward_weights = Setting()
    compile = Setting()
    learner_kwargs = Setting()
    preset = Setting(settings.refuse_assignment)
    recurrent = Setting(settings.refuse_assignment)
    use_sde = Setting(settings.refuse_assignment)
    use_rms_prop = Setting(settings.refuse_assignment)
    privileged_keys = Setting(settings.refuse_assignment)
    policy_kwargs = Setting(settings.refuse_assignment)
    policy_class = Setting(settings.refuse_assignment)
    seed = Setting(lambda model, _, value: model._assign_seed(value))
    rms_prop_eps = Setting(lambda model, _, value: model._assign_rms_prop_eps(value))
    device = Setting(lambda model, _, value: model._assign_device(value))
    env = Setting(lambda model, _, value: model._assign_env(value))
    policy = Setting(lambda model, _, value: model._assign_policy(value))
    circuit_kwargs = Setting(lambda model, _, value: model._assign_circuit_kwargs(value))

    def _init_life(self, env: EnvLike | None, device: th.device | str) -> None:
        self._chooses_device = device == "auto"
        # The settings that the user has left to follow from the env.
        self._derived: list[str] = []
        self._last_legal: np.ndarray | None = None
        self._array_kind: Kind | None = None
        # Whether the next step follows on from the last one that was learned from.
        self._unbroken = False
        self._reader: EnvReader | None = None
        self._rollout: Rollout | None = None
        self._env_references = EnvReferences()
        if env is not None:
            self._adopt(EnvReader(self._wrap_env(env, self.verbose)))

    @staticmethod
    def _wrap_env(env: EnvLike, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env := as_vector_env(env), gym.vector.VectorEnv):
            return VectorEnvAdapter(env)
        env = maybe_make_env(env, verbose)
        if isinstance(env, (gym.Env, VecEnv)):
            Layout(env.observation_space)  # refuses a space by name, before SB3 fails on it obscurely
        return env if isinstance(env, VectorEnvAdapter) else BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _adopt(self, reader: EnvReader) -> None:
        self._reader, vars(self)["env"], self.n_envs = reader, reader.env, reader.env.num_envs
        self.observation_space, self.action_space = reader.env.observation_space, reader.env.action_space
        self._vec_normalize_env = unwrap_vec_normalize(reader.env)
        self._env_references.bind(reader.env)

    @property
    def tasks(self) -> TaskSet:
        """The envs of this life."""
        return self.learner.tasks

    def _setup_model(self) -> None:
        saved, given = vars(self).pop("_loading", (None, {}))
        if saved:
            self._bind_loaded_references()
            saved = migrate.migrate_model(saved, vars(self))
        elif self._reader is None:
            raise ValueError("env=None is not valid for a new model. Pass an env or its id.")
        vars(self).update(given, _derived=[name for name in self._derived if name not in given])
        settings.assign_all(self, CHECKS)
        if saved:
            specs = [TaskSpec(**spec) for spec in vars(self).pop("_task_specs")]
        else:
            assert self._reader is not None
            config = IterationConfig.read(self, 1.0)  # refuses a schedule that gives nonsense
            self._default_sizes = derive_policy_kwargs(self.observation_space, self.preset)
            description = self._reader.describe()
            specs = [self._new_spec(self._reader, description.label, self.homeostasis)]
        if self.use_sde and not isinstance(first := specs[0].action_space, gym.spaces.Box):
            raise ValueError(f"use_sde=True needs continuous actions, and the env has {first}. Leave it out.")
        keywords: dict[str, Any] = settings.policy_keywords(self) | {"active": saved["active"] if saved else 0}
        self.device = settings.check_device(settings.faster_device(self) if self._chooses_device else self.device)

        self.set_random_seed(self.seed)
        # A loaded optimiser has its own rates, and a saved schedule may be one that this Python cannot run.
        arguments = (self.observation_space, self.action_space, (lambda _: 0.0) if saved else self.lr_schedule)
        with self._explain_allocation_failure(self.observation_space):
            policy = self.policy_class(*arguments, env_spaces=[spec.adapter_spec for spec in specs], **keywords)
            self.policy = policy.to(self.device)
            self.policy.update_parameter_groups()  # a subclass may have added or replaced layers
        if saved:
            self.policy.adapter().entry_checksum = 0.0  # unknown, unless the file has one
        else:
            self.policy.record_entry_checksum()
        seed = int(np.random.randint(2**31)) if self.seed is None else self.seed
        self._setup_learner(specs, saved["seed"] if saved else seed, saved)
        if not saved:
            self.tasks.enter(self.tasks.current, description, self.n_envs)
            self._choose_first_head(config)
        elif self.seed is not None:
            if self.seed != saved["model_seed"]:
                self.learner.state.reseed(self.seed)
            # An env may draw from the global generators, and must not meet its first episodes again.
            super().set_random_seed((self.seed + self.tasks.steps) % 2**32)
        self._check_memory(self.tasks.current, self.n_envs, self.n_steps)
        self._apply_settings()
        self._begin_task()

    def _bind_loaded_references(self) -> None:
        """Features extractors and drives may use the env while they are built, which is before it is entered."""
        for env in (self.env, vars(self).pop("_loading_env")):
            if env is not None:
                self._env_references.bind(env)

    def _explain_allocation_failure(self, space: gym.Space) -> AbstractContextManager[None]:
        sizes = self._default_sizes | self.policy_kwargs
        subject = f"the networks with policy_kwargs={sizes} and the observation space {space}"
        return explain_allocation_failure(subject, "Use smaller widths, as in net_arch, or a smaller space.")

    def _setup_learner(self, specs: list[TaskSpec], seed: int, state: dict[str, Any] | None) -> None:
        config = replace(CircuitConfig.read(self, self.circuit_kwargs), novelty_on=None)
        tasks = TaskSet(self.policy, specs, config, seed, self.n_envs)
        tasks.share_out_buffer(self.buffer_size, self.n_steps * self.n_envs)
        self.learner = Learner(tasks)
        if state:
            self.learner.load_state_dict(unpack(pack(state), self.device))  # moves every tensor in it

    def read_config(self) -> IterationConfig:
        """The learner's settings as they stand, with each schedule at the present progress."""
        return IterationConfig.read(self, self._current_progress_remaining)

    def _choose_first_head(self, config: IterationConfig) -> None:
        """In a new env the task head is chosen if it plays, since no drive biases it."""
        self.tasks.current.adapter.chosen_head = TASK
        self.learner.choose_head(config)

    def _new_spec(self, reader: EnvReader, name: str, homeostasis: Any) -> TaskSpec:
        env, variables = reader.describe(), find_variables(homeostasis, reader.raw_env)
        seen = (env.label, (env.fingerprint,), env.observation_space, env.action_space, env.raw_space)
        # The keyword names keys of the first env. A later one need not have them.
        hidden = reader.privileged_keys(self.privileged_keys, strict="learner" not in vars(self))
        return TaskSpec(
            name, *seen, as_setting(homeostasis), variables, normalised=reader.normalised, privileged_keys=hidden
        )

    def _check_memory(self, task: Task, n_envs: int, n_steps: int) -> None:
        check_memory(task.buffer, self.buffer_size or 0, n_steps, n_envs, self.use_credit * self.credit_horizon)

    def _begin_task(self) -> None:
        self._rollout, self._announced, self._buffer_settings = None, False, dict[str, Any]()
        #: Diagnostics of each step of the last rollout, as arrays of shape ``(n_steps, n_envs)``.
        self.last_steps = vitals.StepTable()
        self._renew_rollout_buffer()

    def _renew_rollout_buffer(self) -> None:
        keywords = {name: getattr(self, name) for name in ("device", "gamma", "gae_lambda", "n_envs")}
        keywords |= {"buffer_size": self.n_steps, "buffer_class": self.rollout_buffer_class}
        keywords |= self.rollout_buffer_kwargs
        if keywords != self._buffer_settings:
            layout, self._buffer_settings = self.tasks.current.adapter.observations.layout, keywords
            self.rollout_buffer = sb3_buffer.make_buffer(layout=layout, action_space=self.action_space, **keywords)

    def _assign_seed(self, seed: int | None) -> None:
        settings.assign(self, "seed", seed)
        self.set_random_seed(self.seed)

    def _assign_rms_prop_eps(self, eps: float) -> None:
        settings.assign(self, "rms_prop_eps", eps)
        if self.use_rms_prop:
            for group in self.policy.optimizer.param_groups:
                group["eps"] = self.rms_prop_eps

    def _assign_device(self, device: th.device | str) -> None:
        self._move_to(settings.faster_device(self) if device == "auto" else get_device(device))
        self._chooses_device = device == "auto"

    def _assign_env(self, env: EnvLike | None) -> None:
        if env is None:
            vars(self)["env"] = None
            self._reader = None
            self._vec_normalize_env = None
        else:
            self.set_env(env, force_reset=env is not self.env)

    def _assign_policy(self, module: th.nn.Module) -> None:
        """The weights of another policy are copied. ``torch.compile`` wraps a policy in another module."""
        policy = next((inner for inner in module.modules() if isinstance(inner, KindlePolicy)), module)
        if policy is not self.policy:
            self.policy.load_state_dict(policy.state_dict())

    def _assign_circuit_kwargs(self, circuit_kwargs: dict[str, Any] | None) -> None:
        self._configure_circuits(circuit_kwargs)
        vars(self)["circuit_kwargs"] = circuit_kwargs

    def _configure_circuits(self, circuit_kwargs: dict[str, Any] | None) -> None:
        """Those of the tasks that have been left too, since a checkpoint has one list of drives.

        ``novelty_on`` need only fit the current one.
        """
        config, current = CircuitConfig.read(self, circuit_kwargs), self.tasks.current
        current.circuit.configure(config, current.spec.variables)
        for task in self.tasks:
            if task is not current:
                task.circuit.configure(replace(config, novelty_on=None), task.spec.variables)

    def _apply_settings(self, needs: bool = True) -> None:
        """Bring the current task in line with the attributes. Its needs can change only between two rollouts."""
        task = self.tasks.current
        if needs and (setting := as_setting(self.homeostasis)) != as_setting(task.spec.homeostasis):
            found = [] if isinstance(setting, str) else setting  # "auto" finds none without an env
            if self._reader:
                found = find_variables(setting, self._reader.raw_env)
            spec = replace(task.spec, homeostasis=setting, variables=found)
            task.circuit.configure(task.circuit.config, spec.variables)
            task.spec = spec
        self._configure_circuits(self.circuit_kwargs)
        self.tasks.share_out_buffer(self.buffer_size, self.n_steps * self.n_envs)
        self.policy.set_entropy_floor(self.entropy_floor)

    def _move_to(self, device: th.device) -> None:
        if settings.check_device(device) != self.device:
            state, vars(self)["device"] = self.learner.state_dict(), device
            self.policy.to(device)
            self.policy.update_parameter_groups()
            tasks = self.tasks
            self._setup_learner([task.spec for task in tasks], tasks.seed, state)
            self.tasks.instances = tasks.instances
            self.learner.updates.move_optimizer_state()
            self._begin_task()

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None and "learner" in vars(self):
            self.learner.state.reseed(seed)

    def switch_env(self, env: EnvLike, *, homeostasis: Any = None, name: str | None = None) -> Self:
        """Move to another env, with any spaces and any number of instances. If it is refused, nothing changes.

        The core keeps its weights. A return to a known env brings back its adapter, counts and variables.

        :param homeostasis: The env's variables. By default a known env keeps its own, and a new one has ``"auto"``
            (or none, if the model was created with none).
        :param name: Tells apart envs that look alike. By default an env is named after its id or class.
        """
        reader = EnvReader(self._wrap_env(env, self.verbose))
        description = reader.describe(self.tasks)
        if (task := self.tasks.find(description, name)) is None:
            if homeostasis is None:
                homeostasis = "auto" if self.tasks[0].spec.homeostasis else []
            spec = self._new_spec(reader, name or self.tasks.unused_name(description.label), homeostasis)
            with self._explain_allocation_failure(spec.observation_space):
                task = self.tasks.create(spec, CircuitConfig.read(self, self.circuit_kwargs))
        elif name is None:
            self.tasks.warn_if_unsure(task, description, "pass name=...")
        is_new = task not in self.tasks
        self._enter(reader, task, homeostasis, reset=True)
        if is_new:
            self._choose_first_head(self.read_config())
        self._seed_env()
        self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        return self

    def set_env(self, env: EnvLike, force_reset: bool = True, *, homeostasis: Any = None) -> None:
        """Go on in another instance of the current env, or of an earlier one. The number of instances may change."""
        reader = EnvReader(self._wrap_env(env, self.verbose))
        description = reader.describe(self.tasks)
        task = self.tasks.closest(description)
        if description.fingerprint not in task.spec.fingerprints:
            self.tasks.warn_if_unsure(task, description, "call switch_env(env, name=...)")
        self._enter(reader, task, homeostasis, force_reset)

    def _enter(self, reader: EnvReader, task: Task, homeostasis: Any, reset: bool) -> None:
        reader, moves = reader.with_channels_of(task.spec.observation_space), task is not self.tasks.current
        env = reader.env
        if homeostasis is None:
            homeostasis = task.spec.homeostasis if moves else self.homeostasis
            setting = as_setting(homeostasis)
            if isinstance(setting, list) and any(variable.read for variable in setting):
                # A method of the task's last env is to read the new one.
                homeostasis = list(map(self._env_references.detach_variable, setting))
        found = find_variables(homeostasis, reader.raw_env)
        # Networks that have learned under a VecNormalize go on needing it, whichever env they are given.
        normalised = reader.normalised if unwrap_vec_normalize(env) or not task.steps else task.spec.normalised
        spec = replace(task.spec, homeostasis=as_setting(homeostasis), variables=found, normalised=normalised)
        derived = derive_settings(env.observation_space, env.num_envs, self.preset)
        self._check_memory(task, env.num_envs, derived["n_steps"] if "n_steps" in self._derived else self.n_steps)
        if moves:
            self._apply_settings()
        task.circuit.configure(CircuitConfig.read(self, self.circuit_kwargs), spec.variables)

        # Nothing is refused from here on.
        task.spec, self.homeostasis = spec, copy(homeostasis)
        self.learner.enter(task, reader.describe(self.tasks), env.num_envs)
        if reset or moves or env.num_envs != self.n_envs:
            self._last_obs = self._array_kind = None
        self._unbroken &= self._reader is None  # only a model that has just been loaded goes on where its env stands
        self._adopt(reader)
        if self._last_obs is not None:
            reader.resume(self._last_obs, self._array_kind)
        settings.assign_all(self, self._derived)
        if self._chooses_device:
            self._move_to(settings.faster_device(self))
        self._apply_settings()
        self._begin_task()

    def _seed_env(self) -> None:
        """From the age too, so that a life that goes on meets new episodes."""
        if self.seed is not None and self.env is not None:
            self.env.seed(self.seed + self.tasks.steps)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["learner", "last_steps", "_reader", "_rollout", "_announced", "_buffer_settings", "_chooses_device"]
        return [*super()._excluded_save_params(), *rebuilt, "_env_references"]

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take up weights and optimiser state, as in SB3, of any format version."""
        states = load_path_or_dict
        if not isinstance(states, dict):
            with open_verified(states) as file:
                _, states, _ = load_from_zip_file(file, load_data=False, device=device)
        self.policy.update_parameter_groups()
        if "policy" in states:
            states = states | {"policy": migrate.migrate_policy(states["policy"], self.policy.state_dict())}
        if saved := states.get("policy.optimizer"):
            states = states | {"policy.optimizer": migrate.migrate_optimizer(saved, self.policy.optimizer)}
        super().set_parameters(states, exact_match, device)

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the whole life. ``exclude=["experience_buffer"]`` leaves out its largest part."""
        exclude = list(exclude or [])
        life = self.learner.state_dict("experience_buffer" not in exclude) | {"model_seed": self.seed}
        self._last_obs, self._last_episode_starts = as_numpy((self._last_obs, self._last_episode_starts))
        include = list(include or [])
        snapshot = copy(self)
        attributes = vars(snapshot)
        attributes["_task_specs"] = [vars(task.spec) for task in self.tasks]
        state_dict_names, variable_names = self._get_torch_save_params()
        skipped = {*exclude, *self._excluded_save_params()} - set(include)
        skipped |= {name.partition(".")[0] for name in (*state_dict_names, *variable_names)}
        # An env that the caller has included by name is saved by value.
        skipped |= {name for name in include if isinstance(attributes.get(name), VecEnv)}
        attributes |= serialize_env_users({name: attributes[name] for name in attributes.keys() - skipped})
        save_sb3_zip = partial(super(LifelongAlgorithm, snapshot).save, exclude=exclude, include=include)
        write_checkpoint(path, save_sb3_zip, life)

    @classmethod
    def load(
        cls,
        path: Location,
        env: EnvLike | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Go on with a saved life, in any of its envs or in none. Keywords replace saved settings."""
        keywords = settings.keywords_of(cls, LifelongAlgorithm)
        checks.known_keys("Kindle", kwargs, keywords)
        settings.check_device(get_device(device))
        life, saved, stand_ins = read_checkpoint(path)
        given = {name: value for name, value in (custom_objects or {}).items() if name in keywords} | kwargs
        for name in given.keys() & STRUCTURAL_DEFAULTS.keys():
            settings.refuse_change(name, saved.get(name, STRUCTURAL_DEFAULTS[name]), given[name])
        # It belongs to the env that is loaded, which need not be the one that was saved last.
        homeostasis = None if env is None else given.pop("homeostasis", None)
        objects = stand_ins | {name: value for name, value in (custom_objects or {}).items() if name != "homeostasis"}
        checked = {name: kwargs[name] for name in kwargs.keys() & {"policy_kwargs"}}
        if env is not None:
            env = cls._wrap_env(env, given.get("verbose", saved.get("verbose", 0)))
        references = EnvReferences()
        loading: dict[str, Any] = {"_loading": (life, given), "_loading_env": env, "_env_references": references}
        with references.collect():
            model = super().load(path, None, device, objects, print_system_info, **loading, **checked)
        if (env := model.env if env is None else env) is not None:
            model._reader = None
            model.set_env(env, force_reset, homeostasis=homeostasis)
            model._seed_env()
        return model
