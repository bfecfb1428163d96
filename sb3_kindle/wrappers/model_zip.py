"""Keeps the state of an env's reward wrappers inside any SB3 model's zip, which holds all the model's attributes."""

import io
import warnings
import zipfile
from contextlib import suppress
from itertools import cycle
from operator import attrgetter, methodcaller
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_kindle.wrappers.finder import FoundWrappers

ATTRIBUTE = "intrinsic_reward_state"


class KeptState:
    """The attribute of a model that has wrappers. It reads them at the moment when the model is saved.

    It is loaded back as a plain stream, so the model also loads where this package is not installed.
    """

    # SB3 would write out the text of each entry of a __dict__.
    __slots__ = ("backed_up", "states", "wrappers")

    def __init__(self, wrappers: FoundWrappers) -> None:
        self.wrappers = wrappers
        #: Whether a callback reads the wrappers as they learn.
        self.backed_up = False
        #: The last reading, by env index.
        self.states: dict[int, bytes] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Read the wrappers now. If their processes are gone, as at RL Zoo's last save, the last reading stands."""
        if self.wrappers.reachable:
            with suppress(EOFError, ConnectionError):
                states = self.wrappers.each(methodcaller("state_bytes"))
                self.states = dict(zip(self.wrappers.env_indices, states, strict=True))
                return True
        return False

    def stream(self) -> io.BytesIO:
        """An archive with one member for each wrapper."""
        if not (self.refresh() or self.backed_up):
            warnings.warn(
                "The reward wrappers' processes are gone, so the model holds their state as it was restored, or as "
                "it was last read. Save before closing the env, or learn with IntrinsicRewardCallback.",
                stacklevel=1,
            )
        stream = io.BytesIO()
        # A table of counts is mostly zeros.
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for number, state in enumerate(self.states.values()):
                archive.writestr(f"{number}.pt", state)
        return stream

    def __reduce__(self) -> tuple[Any, ...]:
        return io.BytesIO, (self.stream().getvalue(),)


def _restore(stream: io.BytesIO, wrappers: FoundWrappers, skip_restored: bool) -> None:
    with zipfile.ZipFile(stream) as archive:
        states = [archive.read(name) for name in archive.namelist()]
    restored = wrappers.each(attrgetter("reward_core.restored"))
    for env_index, is_restored, state in zip(wrappers.env_indices, restored, cycle(states)):
        if not (skip_restored and is_restored):
            wrappers.load(env_index, state)


def keep_wrapper_state(model: Any) -> KeptState:
    """Tie a model to its env's wrappers. They go on from the state that it was loaded with, unless they have one."""
    kept = getattr(model, ATTRIBUTE, None)
    if isinstance(kept, KeptState) and kept.wrappers.env is model.env:
        return kept
    wrappers = FoundWrappers(model.env)
    if isinstance(kept, io.BytesIO):
        _restore(kept, wrappers, skip_restored=True)
    setattr(model, ATTRIBUTE, kept := KeptState(wrappers))
    return kept


def restore_wrapper_state(model: BaseAlgorithm, env: VecEnv | None = None) -> None:
    """Give an env's reward wrappers the state that a model was saved with. With more envs, states are used in turn.

    :param model: One that was trained with an ``IntrinsicRewardCallback``.
    :param env: By default the model's own, whose present state the model is then saved with.
    """
    kept, env = getattr(model, ATTRIBUTE, None), env or model.get_env()
    if kept is None:
        raise ValueError("The model holds no wrapper state. Train it with callback=IntrinsicRewardCallback().")
    if not isinstance(env, VecEnv):
        raise ValueError(f"env={env!r} is not a VecEnv. Pass one, or load the model with env=... and leave it out.")
    _restore(kept.stream() if isinstance(kept, KeptState) else kept, FoundWrappers(env), skip_restored=False)
    if model.env is not None and model.env.unwrapped is env.unwrapped:
        keep_wrapper_state(model)
