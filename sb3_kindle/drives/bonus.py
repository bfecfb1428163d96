"""What the bonuses share: when their networks learn, and the scale on which they are paid."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_kindle import checks
from sb3_kindle.arrays import beside, cast, may_be_any, to_device, where_rows
from sb3_kindle.circuit import Drive, Reading, Steps
from sb3_kindle.drives.networks import Embedding
from sb3_kindle.layout import Layout
from sb3_kindle.stats import RunningMoments


class Transitions(NamedTuple):
    """Steps along one axis, in the order of time and then of envs. An observation has a tensor for each field."""

    actions: th.Tensor
    before: list[th.Tensor]
    after: list[th.Tensor]

    @classmethod
    def of(cls, columns: Sequence[th.Tensor]) -> Self:
        """From the actions, the fields of ``before`` and those of ``after``, in one list."""
        middle = len(columns) // 2 + 1
        return cls(columns[0], list(columns[1:middle]), list(columns[middle:]))


class LearnedBonus(Drive):
    """A bonus ``b`` from networks that learn from past steps. It pays ``b / √(mean of b² so far)``.

    :param learning_rate: Of Adam.
    :param block_size: The networks learn each time that this many steps have passed, over all envs, in one pass over
        them. It is rounded up to a whole number of steps of each env. Where a rollout ends has no effect on it.
    :param batch_size: Steps in each minibatch of that pass. It grows by as much as the rounding has grown the block.
    :param hidden_dim: The width of the hidden layers.
    :param feature_dim: The width of the features that the bonus is computed from.
    """

    takes_tensors = True
    fixed_sizes = ("block_size", "hidden_dim", "feature_dim")

    def __init__(
        self,
        weight: float | None = None,
        *,
        learning_rate: float = 3e-4,
        block_size: int = 256,
        batch_size: int = 64,
        hidden_dim: int = 128,
        feature_dim: int = 64,
    ) -> None:
        super().__init__(weight)
        self.learning_rate = checks.number("learning_rate", learning_rate, 0)
        self.block_size = checks.integer("block_size", block_size, 1)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.hidden_dim = checks.integer("hidden_dim", hidden_dim, 1)
        self.feature_dim = checks.integer("feature_dim", feature_dim, 2)

    @abstractmethod
    def make_networks(self) -> dict[str, nn.Module]:
        """Those that become ``self.networks``."""

    @abstractmethod
    def bonus(self, batch: Transitions, first: th.Tensor, valid: th.Tensor) -> th.Tensor:
        """``b`` for ``T × N`` transitions, whose flags have the shape ``(T, N)``."""

    @abstractmethod
    def loss(self, batch: Transitions) -> th.Tensor:
        """What the networks minimise."""

    def setup(self, observation_space: spaces.Space, rng: np.random.Generator) -> None:
        self.networks: Any = nn.ModuleDict(self.make_networks()).to(self.device)
        self.optimizer = th.optim.Adam(self.networks.parameters(), fused=True)
        self.squares, self.rng = RunningMoments().to(self.device), rng

    @th.inference_mode(False)  # they are written in place
    def set_copies(self, n_copies: int) -> None:
        fields = Layout(self.agent_observation_space).fields
        kinds = [(self.agent_action_space.shape or (), th.float32), *2 * [(f.shape, f.torch_dtype) for f in fields]]
        slots = (math.ceil(self.block_size / max(n_copies, 1)), n_copies)
        # The steps that have not been learned from yet, in the first n_waiting rows; see Transitions.of.
        self.block = [th.zeros(*slots, *shape, dtype=dtype, device=self.device) for shape, dtype in kinds]
        self.filled, self.n_waiting = th.zeros(slots, dtype=th.bool, device=self.device), 0

    def read(self, steps: Steps) -> Reading:
        entries, here = Layout(self.agent_observation_space).entries, partial(to_device, device=self.device)
        columns = [here(cast(steps.action, np.float32)), *entries(steps.before), *entries(steps.after)]
        valid = here(steps.valid if steps.observed is None else steps.valid & steps.observed)
        first, pieces, start = here(steps.first), [], 0
        while start < len(valid):
            # Each piece ends where the block is full, so the networks change at the same steps however they are cut.
            rows = slice(start, start + len(self.filled) - (0 if steps.frozen else self.n_waiting))
            piece, start = [column[rows] for column in columns], rows.stop
            with th.no_grad():
                bonus = self.bonus(Transitions.of([c.flatten(0, 1) for c in piece]), first[rows], valid[rows])
            bonus = bonus.double().view_as(valid[rows]).where(valid[rows], 0.0)
            pieces.append(th.stack([bonus, self._scaled(bonus, valid[rows], steps.frozen)]))
            if not steps.frozen:
                self._keep(piece, valid[rows])
        return Reading(*beside(steps.valid, th.cat(pieces, dim=1)))

    def _scaled(self, bonus: th.Tensor, valid: th.Tensor, frozen: bool) -> th.Tensor:
        """Each value over the root mean square of those up to its step. A frozen drive counts none of the new ones."""
        mean: th.Tensor = self.squares.mean
        if not frozen:
            sums, counts = (part.sum(1, keepdim=True).cumsum(0) for part in (bonus.square(), valid))
            mean = (mean * self.squares.count + sums) / (self.squares.count + counts)
            self.squares.merge(sums[-1, 0] / counts[-1, 0].clamp(min=1), 0.0, counts[-1, 0].double())
        return bonus / mean.where(mean > 0, math.inf).sqrt()

    def _keep(self, piece: list[th.Tensor], valid: th.Tensor) -> None:
        """A filler step leaves the older step in its slot. Sorting it out would wait for a GPU."""
        rows = slice(self.n_waiting, self.n_waiting + len(valid))
        for stored, column in zip(self.block, piece, strict=True):
            stored[rows] = where_rows(valid, column, stored[rows])
        self.filled[rows] |= valid
        self.n_waiting = rows.stop % len(self.filled)
        if not self.n_waiting and may_be_any(self.filled):
            self._learn()

    def _learn(self) -> None:
        filled, order = self.filled.flatten(), to_device(self.rng.permutation(self.filled.numel()), self.device)
        # The slots that hold a step, in a random order, and as many again as there are empty ones.
        rows = filled.argsort(descending=True, stable=True)[order % filled.sum().clamp(min=1)]
        columns = [column.flatten(0, 1)[rows] for column in self.block]
        for module in self.networks.modules():
            if isinstance(module, Embedding):
                module.observe(Transitions.of(columns).after)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        batch_size = math.ceil(self.batch_size * len(rows) / self.block_size)
        for batch in zip(*(column.split(batch_size) for column in columns), strict=True):
            self.loss(Transitions.of(batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = ([tuple(column.shape[2:]) for column in block] for block in (state["block"], self.block))
        if saved != own:
            raise ValueError(
                f"The saved {self.name!r} read actions and observations of the shapes {saved}, and this one reads "
                f"{own}. Stack and transpose the observations as they were when it was saved."
            )
        super().load_state_dict(state)
