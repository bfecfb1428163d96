"""The last steps before the running rollout, which its rewards may still be credited to."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_kindle.data.batch import Batch


@dataclass
class Decisions(Batch):
    """What the policy and the credit assigner need to know of some steps, each ``(T, N, ...)``.

    :param inputs: The observation's fields if the env's input network learns, else the token alone.
    :param actions: Codes of the sampled actions.
    :param heads: The index of the policy head that acted.
    :param serial_numbers: In the replay buffer; -1 for a step that was not stored.
    :param features: What the assigner reads of each step.
    :param contrasts: Each action's code less the policy's expected code.
    :param credit: All that each step has received so far.
    :param memory: As it was before each step, if the policy has one.
    """

    inputs: list[th.Tensor]
    actions: th.Tensor
    heads: th.Tensor
    serial_numbers: th.Tensor
    legal: th.Tensor | None
    log_probs: th.Tensor
    features: th.Tensor
    contrasts: th.Tensor
    credit: th.Tensor
    memory: th.Tensor | None = None


class CreditHistory:
    """The last decisions of each env, and how far back its episode reaches into them."""

    def __init__(self) -> None:
        self.past: Decisions | None = None
        self.ages = th.zeros(0, dtype=th.int64)

    def cut(self) -> None:
        """Forget the past, because the next step does not follow from it."""
        self.past, self.ages = None, self.ages[:0]

    def join(self, decisions: Decisions, first: th.Tensor, length: int) -> tuple[Decisions, th.Tensor]:
        """Put the last ``length`` steps in front of a rollout's.

        :param first: True where no earlier step belongs to the same episode, shape ``(T, N)``.
        :return: The steps, ``(length + T, N, ...)``; and how many of its own episode precede each new one, ``(T, N)``.
        """
        # Until there is a past, any real step will do in its place, since no credit reaches it.
        past = decisions.map(lambda tensor: tensor[:1].expand(length, *tensor.shape[1:]))
        known_ages = first.new_zeros(first.shape[1], dtype=th.int64)
        if self.past is not None and [t.shape for t in self.past.tensors()] == [t.shape for t in past.tensors()]:
            past, known_ages = self.past, self.ages
        steps = th.arange(len(first), device=first.device)[:, None]
        ages = steps - steps.where(first, -known_ages).cummax(0).values
        return past.map(lambda old, new: th.cat([old, new]), decisions), ages

    def keep(self, joined: Decisions, ages: th.Tensor) -> None:
        """Keep the end of what :meth:`join` returned, for the next rollout."""
        self.past, self.ages = joined.map(lambda tensor: tensor[len(ages) :].clone()), ages[-1] + 1

    def state_dict(self) -> dict[str, Any]:
        return {"past": self.past and vars(self.past), "ages": self.ages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.past, self.ages = state["past"] and Decisions(**state["past"]), state["ages"]
