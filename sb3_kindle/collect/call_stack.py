"""All access to stack frames for the collector, the wrappers and the diagnostics.

SB3 passes ``predict`` no env, tells an env nothing of its algorithm or monitors, and lets no one add a wrapper to an
env in a running worker. The functions here find those objects among the local variables of SB3's functions.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm

MONITOR_STEPS = ("Monitor.step", "VecMonitor.step_wait")
MONITOR_RESETS = ("Monitor.reset", "VecMonitor.reset")
TRAINING_LOOPS = ("collect_rollouts", "evaluate_candidates")
CALLBACK_MODULE = "stable_baselines3.common.callbacks"
ARS_WORKER_MODULE = "sb3_contrib.common.vec_env.async_eval"
WORKER_MODULES = (
    "stable_baselines3.common.vec_env.subproc_vec_env",
    "sb3_kindle.integrations.ray_worker",
    ARS_WORKER_MODULE,
)
EVALUATION_MODULES = ("stable_baselines3.common.evaluation", "rl_zoo3.enjoy", "rl_zoo3.record_video")


def _iterate_frames() -> Iterator[FrameType]:
    """The frames of the callers outside this module, innermost first, without those that a fork has inherited."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "BaseProcess._bootstrap":
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _get_module_name(frame: FrameType) -> str:
    # Under ``python -m``, ``__name__`` is "__main__".
    return getattr(frame.f_globals.get("__spec__"), "name", "")


def _assign_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # before PEP 667, f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@dataclass(slots=True)
class Callers:
    """The code outside a wrapper that is waiting for its step.

    :param model: The algorithm, if this is a step of its training rather than of a callback's evaluation.
    :param worker: The module of the worker's loop, if this is another process than the algorithm's.
    """

    monitors: list[Any] = field(default_factory=list)
    model: BaseAlgorithm | None = None
    worker: str | None = None


def find_callers() -> Callers:
    callers = Callers()
    for frame in _iterate_frames():
        module = _get_module_name(frame)
        if module == CALLBACK_MODULE:
            break
        if frame.f_code.co_qualname in MONITOR_STEPS and module.startswith("stable_baselines3."):
            callers.monitors.append(frame.f_locals["self"])
        elif frame.f_code.co_name in TRAINING_LOOPS and isinstance(frame.f_locals.get("self"), BaseAlgorithm):
            callers.model = frame.f_locals["self"]
            break
        elif module in WORKER_MODULES:
            callers.worker = module
            break
    return callers


def is_unmonitored_async_reset() -> bool:
    """Whether ``learn(async_eval=...)`` is resetting the caller, with no monitor in between."""
    for frame in _iterate_frames():
        if frame.f_code.co_qualname in MONITOR_RESETS or _get_module_name(frame) == CALLBACK_MODULE:
            return False
        if frame.f_code.co_qualname == "ARS.learn":
            return frame.f_locals["async_eval"] is not None
    return False


def get_vec_monitor_infos() -> Any:
    """The infos of the step that the calling ``VecMonitor`` is recording."""
    frames = (frame for frame in _iterate_frames() if frame.f_code.co_qualname == "VecMonitor.step_wait")
    return next(frames).f_locals["infos"]


def get_evaluation_locals() -> Mapping[str, Any]:
    """The local variables of the calling evaluation loop of SB3 or the zoo; empty if there is none."""
    frames = (frame for frame in _iterate_frames() if _get_module_name(frame) in EVALUATION_MODULES)
    return next((frame.f_locals for frame in frames), {})


def find_zoo_directory() -> Path | None:
    """The run's output directory if RL Zoo is the caller. The zoo passes it to no callback."""
    for frame in _iterate_frames():
        if _get_module_name(frame) == "rl_zoo3.exp_manager":
            directory = Path(frame.f_locals["self"].save_path)
            trial = frame.f_locals.get("trial")
            return directory if trial is None else directory / f"trial_{trial.number}"
    return None


def wrap_worker_env(wrap: Callable[[gym.Env], Any]) -> None:
    """While a worker's loop receives a command, have it use ``wrap(env)`` from that command on."""
    frames = _iterate_frames()
    next(frames)  # the function that unpickling has called
    loop = next(frame for frame in frames if not _get_module_name(frame).startswith("multiprocessing."))
    for name, value in list(loop.f_locals.items()):
        if isinstance(value, gym.Env):
            _assign_local(loop, name, wrap(value))


def replace_learn_callback(replace: Callable[[BaseAlgorithm, Any], Any]) -> None:
    """If ``learn`` is resetting its env, have it use ``replace(model, callback)`` as its callback."""
    for frame in _iterate_frames():
        if frame.f_code.co_name == "_setup_learn" and "callback" in frame.f_locals:
            _assign_local(frame, "callback", replace(frame.f_locals["self"], frame.f_locals["callback"]))
            return
