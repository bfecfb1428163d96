"""Finds the action masks of any kind of env."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from torch.utils.weak import WeakIdKeyDictionary

from sb3_kindle.arrays import as_numpy
from sb3_kindle.collect.access import foreign_attribute, layers, on_each_env, own_attribute
from sb3_kindle.collect.call_stack import get_evaluation_locals
from sb3_kindle.collect.vector_env import VectorEnvAdapter
from sb3_kindle.models.actions import action_width
from sb3_kindle.models.inputs import as_legal, flat_mask

METHOD, KEY = "action_masks", "action_mask"
_METHODS = WeakIdKeyDictionary()


def _mask_method(env: VecEnv) -> str | None:
    """Whether the env has one method for ``"all"`` its envs, one for ``"each"``, or none."""
    if env not in _METHODS:
        each = on_each_env(env, lambda one: one.has_wrapper_attr(METHOD)) or [foreign_attribute(env, METHOD)]
        if any(each) and not all(each):
            raise ValueError(f"Only some of the envs have {METHOD}(). Give it to all of them.")
        _METHODS[env] = "all" if own_attribute(env, METHOD) else "each" if all(each) else None
    return _METHODS[env]


class MaskReader:
    """Masks come from an ``action_masks()`` method of any layer, or else from ``info["action_mask"]``."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.possible = env, not isinstance(env.action_space, spaces.Box)
        self.method = _mask_method(env) if self.possible else None
        self.base = [layer for layer in layers(env) if isinstance(layer, VecEnv)][-1]

    def __call__(self, infos: Sequence[dict[str, Any]] | None = None, reset: Iterable[int] = ()) -> np.ndarray | None:
        """The masks for the next step, shape ``(n_envs, width)``; None if the env has none.

        :param infos: Of the last step; None after a reset.
        :param reset: The envs that the last step has reset.
        """
        if not self.possible:
            return None
        env, base = self.env, self.base
        if self.method:
            masks = own_attribute(env, METHOD)() if self.method == "all" else base.env_method(METHOD)
        elif isinstance(base, VectorEnvAdapter):
            masks = self._from_vector_infos(base.current_infos)
        else:
            after_reset = getattr(base, "reset_infos", None) or [{}] * env.num_envs
            current = list(after_reset if infos is None else infos)
            # SuperSuit wraps no VecEnv, and puts the infos of its own resets into those of the step.
            for env_index in () if isinstance(base, VecEnvWrapper) else reset:
                current[env_index] = after_reset[env_index]
            masks = self._filled([info.get(KEY) for info in current])
        if masks is None:
            return None
        if isinstance(base, VectorEnvAdapter):
            # An ended episode may allow nothing, and its filler step still needs some action.
            masks = flat_mask(as_numpy(masks)).reshape(env.num_envs, -1).astype(bool)
            masks |= as_numpy(base.autoreset.resetting)[:, None]
        return as_legal(masks, env.num_envs, env.action_space)

    def _from_vector_infos(self, infos: Any) -> Any:
        if not isinstance(infos, dict):
            return self._filled([info.get(KEY) for info in infos])
        if KEY not in infos or np.all(given := as_numpy(infos.get(f"_{KEY}", True))):
            return infos.get(KEY)
        return self._filled([mask if is_given else None for mask, is_given in zip(infos[KEY], given, strict=True)])

    def _filled(self, masks: list[Any]) -> list[Any] | None:
        """An env that gives no mask allows everything."""
        if all(mask is None for mask in masks):
            return None
        return [np.ones(action_width(self.env.action_space)) if mask is None else mask for mask in masks]


def masks_of_evaluation(episode_start: np.ndarray | None) -> np.ndarray | None:
    """The masks of the env that SB3's or the zoo's evaluation is stepping, if that is who called ``predict``."""
    # These loops pass predict() only the observation, and keep their env and its last results in local variables.
    variables = get_evaluation_locals()
    env = variables.get("env")
    if episode_start is None or not isinstance(env, VecEnv):
        return None
    reader = MaskReader(env)
    # evaluate_policy stops updating episode_start for an env that has played its share, and goes on stepping it.
    ended = variables.get("dones", episode_start)
    # record_video drops the infos.
    infos = variables.get("infos", vars(reader.base).get("buf_infos"))
    return reader(infos, np.flatnonzero(ended))
