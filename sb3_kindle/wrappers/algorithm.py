"""What a wrapper takes from the algorithm that steps it."""

from typing import NamedTuple, Self

from stable_baselines3.common.base_class import BaseAlgorithm


class Algorithm(NamedTuple):
    """What a wrapper needs to know of the algorithm that it trains. It can be sent to another process.

    :param ranks_returns: Whether it learns from the monitor's record of each episode, as ARS does.
    """

    gamma: float | None = None
    seed: int | None = None
    ranks_returns: bool = False

    @classmethod
    def of(cls, model: BaseAlgorithm) -> Self:
        return cls(getattr(model, "gamma", None), model.seed, hasattr(model, "evaluate_candidates"))
