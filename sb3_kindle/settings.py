"""``Kindle``'s settings are its attributes, which ``load`` writes with no constructor and callbacks may assign."""

import inspect
import re
from collections import deque
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.utils import FloatSchedule

from sb3_kindle import checks
from sb3_kindle.config import CHECKS
from sb3_kindle.defaults import derive_settings
from sb3_kindle.layout import Layout
from sb3_kindle.policies import KindlePolicy

# The policy's keywords that are the model's own, and all that it is not given through policy_kwargs.
HANDED_ON = ("use_sde", "recurrent", "entropy_floor")
SET_BY_KINDLE = (*HANDED_ON, "observation_space", "action_space", "lr_schedule", "env_spaces", "active")
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "ent_coef", "vf_coef")
# From this many values in a minibatch's observations and tokens, a GPU's speed outweighs the trip to it.
GPU_BATCH_VALUES = 2**16


def keywords_of(cls: type, base: type) -> list[str]:
    """The named parameters of a class's constructor and of its ancestors', up to ``base``."""
    owners = [owner for owner in cls.__mro__ if issubclass(owner, base) and "__init__" in vars(owner)]
    signatures = [inspect.signature(owner.__init__) for owner in owners]
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    return [p.name for p in parameters if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def refuse_change(name: str, old: Any, new: Any) -> None:
    if new != old:
        raise ValueError(
            f"{name} cannot change from {old!r}, since it shapes the networks. Create a new model for that."
        )


def assign(model: Any, name: str, value: Any) -> None:
    """Check a setting, and store it in its proper type, together with what SB3 derives from it.

    :raises ValueError: Naming the value and the fix.
    """
    attributes = vars(model)
    defaults = derive_settings(model.observation_space, model.n_envs, model.preset)
    is_derived = value is None and name in defaults
    if not (callable(value) and name in SCHEDULES):
        value = CHECKS[name](name, defaults[name] if is_derived else value)
    attributes["_derived"] = sorted({*model._derived, name} if is_derived else {*model._derived} - {name})
    attributes[name] = FloatSchedule(value) if name.startswith("clip_range") and value is not None else value
    if name == "learning_rate":
        attributes["lr_schedule"] = FloatSchedule(value)
    elif name == "stats_window_size":
        attributes["_stats_window_size"] = value
        for buffer in ("ep_info_buffer", "ep_success_buffer"):
            attributes[buffer] = None if attributes[buffer] is None else deque(attributes[buffer], maxlen=value)


def refuse_assignment(model: Any, name: str, value: Any) -> None:
    """For the settings that decide which weights and optimiser state there are."""
    refuse_change(name, getattr(model, name), value)


class Setting:
    """An attribute that is checked when it is assigned, and then acts as the constructor's keyword would have.

    The value is kept in the instance's ``__dict__`` under the same name, where SB3 saves and loads it.

    :param setter: Called as ``setter(model, name, value)`` once the model is set up. It stores the value.
    """

    def __init__(self, setter: Callable[[Any, str, Any], None] = assign) -> None:
        self.setter = setter

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if self.name not in vars(model):
            raise AttributeError(self.name)
        return vars(model)[self.name]

    def __set__(self, model: Any, value: Any) -> None:
        if "learner" in vars(model):
            self.setter(model, self.name, value)
        else:
            vars(model)[self.name] = value

    def __delete__(self, model: Any) -> None:
        del vars(model)[self.name]


def assign_all(model: Any, names: Any) -> None:
    """Check some settings as they stand. Those that follow from the env are derived again."""
    for name in list(names):
        assign(model, name, None if name in model._derived else getattr(model, name))


def policy_keywords(model: Any) -> dict[str, Any]:
    """The keywords for the policy: ``policy_kwargs``, and those of the model that the policy acts on."""
    if not (isinstance(model.policy_class, type) and issubclass(model.policy_class, KindlePolicy)):
        raise ValueError(f"policy={model.policy_class!r} is not valid. Use 'MlpPolicy' or a subclass of KindlePolicy.")
    if not isinstance(model.policy_kwargs, dict):
        raise ValueError(f"policy_kwargs={model.policy_kwargs!r} is not valid. Use a dict.")
    known = set(keywords_of(model.policy_class, KindlePolicy)) - set(SET_BY_KINDLE)
    checks.known_keys("policy_kwargs", model.policy_kwargs, known)
    keywords = model._default_sizes | model.policy_kwargs | {name: getattr(model, name) for name in HANDED_ON}
    if model.use_rms_prop and "optimizer_class" not in keywords:
        rms_prop = {"alpha": 0.99, "eps": model.rms_prop_eps} | (keywords.get("optimizer_kwargs") or {})
        keywords |= {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": rms_prop}
    return keywords


def faster_device(model: Any) -> th.device:
    """What ``device="auto"`` means: the env's GPU, any for images, wide networks and large batches, else the CPU."""
    if not th.cuda.is_available():
        return th.device("cpu")
    device = th.device(model._array_kind[1] if model._array_kind else "cpu")
    if device.type == "cuda" and device.index < th.cuda.device_count():  # a saved model may be of another machine
        return th.device("cuda") if device.index == th.cuda.current_device() else device
    net_arch = (model._default_sizes | model.policy_kwargs).get("net_arch")
    widths = map(int, re.findall(r"\b\d+\b", str(net_arch)))  # the policy checks its form
    inputs = sum(field.size for field in Layout(model.observation_space).fields)
    values = model.batch_size * (inputs + max([64, *widths]))
    return th.device("cuda" if values >= GPU_BATCH_VALUES else "cpu")


def check_device(device: th.device) -> th.device:
    if device.type == "mps":
        raise ValueError("device='mps' has no float64, in which Kindle keeps returns and statistics. Use device='cpu'.")
    return device
