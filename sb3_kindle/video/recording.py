"""Lets a copy of an agent live through one rollout, and keeps what it saw, felt and was paid."""

import io
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_kindle.circuit import HomeostaticVariable
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.config import EXPLORATION
from sb3_kindle.experiments.tour import instances
from sb3_kindle.integrations.extras import require
from sb3_kindle.kindle import Kindle
from sb3_kindle.learner.rewards import get_paid_keys
from sb3_kindle.lifelong import EnvLike
from sb3_kindle.tasks import Task

# In pixels. The env's frames are fitted into a square of this side.
FRAME_SIDE = 480
MUST_RENDER = 'A video needs an env that is made with render_mode="rgb_array", and whose render() returns an RGB image.'


@dataclass
class Recording:
    """The real steps of one env. Each array starts with the axis ``(T,)``.

    :param frames: Image files of the state in which each action was chosen.
    :param needs: The values that each step led to, shape ``(T, n_variables)``.
    :param paid: What each drive with a weight paid for the step.
    :param credit: What later rewards were moved to each step, in reward units; None without credit assignment.
    """

    env: str
    frames: list[Path]
    variables: Sequence[HomeostaticVariable]
    needs: np.ndarray
    paid: dict[str, np.ndarray]
    credit: np.ndarray | None
    credit_trust: float
    done: np.ndarray
    terminated: np.ndarray


@contextmanager
def making(source: str) -> Iterator[None]:
    """Says in plain words why an env could not be made."""
    try:
        yield
    except (gym.error.Error, ImportError, TypeError) as error:
        fix = f" {MUST_RENDER}" if "render_mode" in str(error) else ""
        raise ValueError(f"The env {source} cannot be made: {str(error).rstrip('.')}.{fix}") from error


def _frame(env: VecEnv) -> np.ndarray:
    try:
        frame = np.asarray(next(iter(env.get_images()), None)) if env.render_mode == "rgb_array" else np.zeros(0)
    except (NotImplementedError, gym.error.Error) as error:
        raise ValueError(f"The env cannot render ({error!r}). {MUST_RENDER}") from error
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype.kind not in "ui":
        raise ValueError(f"The env gives no image of bytes under render_mode={env.render_mode!r}. {MUST_RENDER}")
    return frame[..., :3].astype(np.uint8)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Loading a model seeds them, and an env that is being trained in may draw from them."""
    states = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(range(th.cuda.device_count() if th.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def prepared(model: Kindle, env: EnvLike, name: str | int | None) -> Iterator[tuple[VecEnv, Task]]:
    """An env that is known to render, with frozen statistics, and the task that it is an instance of."""
    if not isinstance(model, Kindle):
        raise ValueError(f"A video of the drives needs a Kindle, and the model is a {type(model).__name__}.")
    with _global_generators_kept(), ExitStack() as stack:
        if isinstance(env, str):
            with making(env):
                env = stack.enter_context(gym.make(env, render_mode="rgb_array"))
        reader = EnvReader(Kindle._wrap_env(env))
        vec_env, description, tasks = reader.env, reader.describe(model.tasks), model.tasks
        if model.env is not None and instances(vec_env) & instances(model.env):
            raise ValueError("The model trains in this env, whose episodes a video would cut off. Make another one.")
        task = tasks.closest(description) if name is None else tasks.find(description, tasks.named(name).name)
        assert task is not None
        if name is None or description.fingerprint not in task.spec.fingerprints:
            tasks.warn_if_unsure(task, description, "give the keywords of training, or another env's name")
        normaliser, own = unwrap_vec_normalize(vec_env), model.get_vec_normalize_env()
        untransposed = vec_env.venv if isinstance(vec_env, VecTransposeImage) else vec_env
        if not normaliser and own and task is tasks.current and own.observation_space == untransposed.observation_space:
            vec_env = normaliser = deepcopy(own)  # which leaves its env behind
            normaliser.set_venv(untransposed)
        if normaliser is not None:
            stack.callback(setattr, normaliser, "training", normaliser.training)
            normaliser.training = False
        elif task.spec.normalised:
            raise ValueError(
                f"{task.name} was learned under a VecNormalize, and this env has none. "
                "Wrap it with VecNormalize.load(path, env), or give the command --vec-normalize PATH."
            )
        vec_env.reset()
        _frame(vec_env)
        yield vec_env, task


class _Camera(BaseCallback):
    """Keeps frames on disk, since credit is known only once the rollout is over."""

    model: Any

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.frames = folder, list[Path]()

    def _on_rollout_start(self) -> None:
        self._on_step()

    def _on_step(self) -> bool:
        images = require("PIL.Image", "video")
        image = images.fromarray(_frame(self.training_env))
        image.thumbnail((FRAME_SIDE, FRAME_SIDE))
        self.frames.append(self.folder / f"{len(self.frames)}.png")
        image.save(self.frames[-1], compress_level=1)
        return True


def _copy(model: Kindle, task: Task, n_steps: int) -> Kindle:
    stream = io.BytesIO()
    model.save(stream, exclude=["experience_buffer"])
    stream.seek(0)
    # gSDE's noise would otherwise be held for the one long rollout.
    hold = model.sde_sample_freq if model.sde_sample_freq > 0 else model.n_steps
    settings: dict[str, Any] = {"n_steps": n_steps, "sde_sample_freq": hold, "compile": False, "verbose": 0}
    # The head that predict() uses plays every episode.
    settings["exploration_fraction"] = int(task.adapter.chosen_head == EXPLORATION)
    return type(model).load(stream, device="cpu", **settings)


def record(model: Kindle, env: VecEnv, task: Task, n_steps: int, seed: int, folder: Path) -> Recording:
    """Run a copy in what :func:`prepared` gave. Its frames go into the ``folder``."""
    twin, camera = _copy(model, task, n_steps), _Camera(folder)
    twin.switch_env(env, name=task.name).set_random_seed(seed)
    twin.set_logger(Logger(None, []))
    # The rollout is collected and paid, and then left lying where the update would have taken it.
    vars(twin).update(train=lambda: None, _announced=True)
    twin.learn(1, camera, log_interval=None)
    rollout, circuit = twin._rollout, twin.tasks.current.circuit
    assert rollout is not None

    steps = rollout.trajectory.steps.on_host()
    rows = np.flatnonzero(steps.valid[:, 0])
    weights = [*circuit.base_weights, len(circuit.read_needs.variables), circuit.config.extrinsic_weight]
    keys = zip(get_paid_keys(twin.tasks.current), weights, strict=True)
    return Recording(
        env=task.name,
        frames=[camera.frames[row] for row in rows],
        variables=circuit.read_needs.variables,
        needs=steps.needs[rows, 0],
        paid={key: rollout.per_step[key][rows, 0] for key, weight in keys if weight or rollout.per_step[key].any()},
        credit=rollout.credit.received[-n_steps:].numpy()[rows, 0] if twin.use_credit else None,
        credit_trust=twin.diagnostics()["credit_trust"],
        done=rollout.trajectory.done.numpy()[rows, 0],
        terminated=steps.terminated[rows, 0],
    )
