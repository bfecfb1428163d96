"""The keywords that every wrapper takes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from sb3_kindle import checks
from sb3_kindle.config import CHECKS, CircuitConfig
from sb3_kindle.wrappers.pretrained import PretrainedParts

# These decide what a wrapper is built from.
FIXED = ("seed", "model", "monitor")


@dataclass(frozen=True)
class WrapperSettings:
    """Each can be written in YAML.

    :param surprise_weight: Of the world model's unexpected error. At 0, no network is built.
    :param novelty_weight: Of seldom-seen states.
    :param homeostatic_weight: Of keeping the homeostatic variables in their bands.
    :param order_weight: Of settling down.
    :param extrinsic_weight: Of the env's reward, which is added as it is.
    :param homeostasis: ``"auto"`` for the env's own variables or the stock table's, a list of variables, or ``[]``.
    :param gamma: The discount, from which the charges for an ending follow. By default the algorithm's.
    :param seed: Of the digest and the networks. By default the env's, which the algorithm sets to its own. The global
        generators are neither read nor moved.
    :param circuit_kwargs: Rarer settings of the circuit, and drives of your own; see ``CircuitConfig``.
    :param model: A trained ``Kindle``, or the path of one, whose networks and circuit the wrapper starts from.
    :param frozen: Pay as usual, but count and learn nothing.
    :param passthrough: Leave the env's reward and info as they are, until ``activate()`` is called.
    :param monitor: Record the env's own return beneath the wrapper, unless a monitor there already does.
    :param compile: Compile the world model's predictions. ``"auto"`` does so once the run has lasted long enough.
    """

    surprise_weight: float = CircuitConfig.surprise_weight
    novelty_weight: float = CircuitConfig.novelty_weight
    homeostatic_weight: float = CircuitConfig.homeostatic_weight
    order_weight: float = CircuitConfig.order_weight
    extrinsic_weight: float = CircuitConfig.extrinsic_weight
    homeostasis: Any = "auto"
    gamma: float | None = None
    seed: int | None = None
    circuit_kwargs: Mapping[str, Any] | None = None
    model: PretrainedParts | None = None
    frozen: bool = False
    passthrough: bool = False
    monitor: bool = True
    compile: bool | str = "auto"

    def __post_init__(self) -> None:
        for name in ("frozen", "passthrough", "monitor"):
            vars(self)[name] = checks.flag(name, getattr(self, name))
        vars(self)["compile"] = CHECKS["compile"]("compile", self.compile)
        if self.seed is not None:
            vars(self)["seed"] = checks.integer("seed", self.seed, 0)

    @classmethod
    def from_keywords(cls, owner: str, keywords: dict[str, Any]) -> "WrapperSettings":
        """Check what a user passed to the wrapper class ``owner``."""
        checks.known_keys(owner, keywords, KEYWORDS)
        if keywords.get("model") is not None:
            keywords = keywords | {"model": PretrainedParts.of(keywords["model"])}
        return cls(**keywords)

    @property
    def needs(self) -> Any:
        """The ``homeostasis`` in force, which may be inherited from the model."""
        inherited = self.model.homeostasis if self.model and self.homeostasis == "auto" else None
        return inherited or self.homeostasis

    def circuit_config(self, algorithms_gamma: float | None) -> CircuitConfig:
        given = self.circuit_kwargs
        if self.model is not None and isinstance(given, (Mapping, type(None))):
            given = {**self.model.circuit_kwargs, **(given or {})}
        gamma = next(gamma for gamma in (self.gamma, algorithms_gamma, CircuitConfig.gamma) if gamma is not None)
        return CircuitConfig.read(replace(self, gamma=gamma), given)


KEYWORDS = tuple(field.name for field in fields(WrapperSettings))
