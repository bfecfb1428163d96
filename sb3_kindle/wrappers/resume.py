"""Restores wrappers in worker processes from a loaded model that learns without ``IntrinsicRewardCallback``.

Such a run executes no code of this package in the algorithm's process, except when it unpickles a worker's reply. So
a key of the reset's ``info`` adds a callback to ``learn`` as it is unpickled, and arrives as a plain string.
"""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from sb3_kindle.collect.call_stack import replace_learn_callback
from sb3_kindle.wrappers.model_zip import ATTRIBUTE, KeptState, keep_wrapper_state


class _ResumeCallback(CallbackList):
    """Runs the user's callbacks first, since ``IntrinsicRewardCallback(keep_state=False)`` discards the state."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if getattr(self.model, ATTRIBUTE, None) is not None:
            keep_wrapper_state(self.model)

    def _on_training_end(self) -> None:
        super()._on_training_end()
        state = getattr(self.model, ATTRIBUTE, None)
        if isinstance(state, KeptState) and not state.backed_up:
            state.refresh()


def _add_resume_callback(model: BaseAlgorithm, callback: Any) -> Any:
    if getattr(model, ATTRIBUTE, None) is None or isinstance(callback, _ResumeCallback):
        return callback
    if isinstance(callback, list):
        return _ResumeCallback(callback)
    return _ResumeCallback([callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)])


def _receive_key(key: str) -> str:
    replace_learn_callback(_add_resume_callback)
    return key


class ResumeKey(str):
    """A key of ``info`` that requests the saved state from the process that first unpickles it."""

    was_sent = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ResumeKey":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker repeats the reset's info in its reply to every step.
        constructor = str if self.was_sent else _receive_key
        self.was_sent = True
        return constructor, (str(self),)
