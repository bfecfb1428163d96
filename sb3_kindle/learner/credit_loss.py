"""Runs the credit assigner over windows of steps, for its loss and for the credit that it would move."""

import math
from dataclasses import dataclass

import torch as th
from torch.nn import functional as F

from sb3_kindle.data.batch import Batch
from sb3_kindle.models.credit import CreditAssigner, Explanation, window_lags
from sb3_kindle.models.gradient_step import Loss

# Rewards that one window explains. Attention then costs horizon + CHUNK a step, however long the rollout is.
CHUNK = 64
# A rollout is explained in pieces with this many attention weights. On a CPU they then stay in its cache.
PIECE_VALUES, GPU_PIECE_VALUES = 2**18, 2**26


@dataclass
class CreditBatch(Batch):
    """What the assigner reads and predicts.

    The first two fields cover the history and then the rollout, ``(horizon - 1 + T, N, ...)``. The others cover the
    rollout, ``(T, N, ...)``. Once cut into windows, they are ``(B, W, ...)`` and ``(B, C, ...)``.

    :param actions: Codes of the actions that the env received.
    :param ages: How many steps of the same episode precede each step.
    :param rewards: Standardised, as are the TD errors ``deltas``.
    :param valid: 0 for a filler step.
    """

    features: th.Tensor
    contrasts: th.Tensor
    actions: th.Tensor
    ages: th.Tensor
    rewards: th.Tensor
    deltas: th.Tensor
    valid: th.Tensor


class Windows:
    """A :class:`CreditBatch`, cut into overlapping windows of one env each."""

    def __init__(self, batch: CreditBatch) -> None:
        self.n_steps, self.n_envs = batch.ages.shape
        self.horizon = len(batch.features) - self.n_steps + 1
        self.n_chunks = math.ceil(self.n_steps / CHUNK)
        self.chunk = math.ceil(self.n_steps / self.n_chunks)
        self.span = self.horizon - 1 + self.chunk
        padding, device = self.n_chunks * self.chunk - self.n_steps, batch.ages.device
        if padding:
            batch = batch.map(lambda column: F.pad(column, (0, 0) * (column.dim() - 1) + (0, padding)))
        self.flat = batch.map(lambda column: column.flatten(0, 1))
        starts = th.arange(self.n_chunks, device=device)[:, None] * self.chunk * self.n_envs
        starts = (starts + th.arange(self.n_envs, device=device)).flatten()
        #: For each window, its rows of ``flat``; shape ``(n_windows, span)``.
        self.rows = starts[:, None] + th.arange(self.span, device=device) * self.n_envs

    def __len__(self) -> int:
        return len(self.rows)


def cut_windows(flat: CreditBatch, rows: th.Tensor, horizon: int) -> CreditBatch:
    """The windows with some of ``Windows.rows``."""
    explained = rows[:, : rows.shape[1] - horizon + 1]
    return CreditBatch(
        features=F.embedding(rows, flat.features),
        contrasts=F.embedding(rows, flat.contrasts),
        **{name: getattr(flat, name)[explained] for name in ("actions", "ages", "rewards", "deltas", "valid")},
    )


def explain(assigner: CreditAssigner, windows: CreditBatch) -> Explanation:
    horizon = windows.features.shape[1] - windows.ages.shape[1] + 1
    return assigner(windows.features, windows.contrasts, windows.actions, windows.ages, horizon)


def credit_loss(assigner: CreditAssigner, windows: CreditBatch) -> Loss:
    """``mean (r − b)² + mean (r − stop(b) − Σ shares)² + mean (δ − direct effect)²``.

    The baseline ``b`` learns alone, and the attention from what it leaves. So whatever the present can explain is never
    put on the past, and in a Markov env no credit moves.
    """
    baseline, _, shares = explain(assigner, windows)
    residual, explained = windows.rewards - baseline, slice(-windows.ages.shape[1], None)
    direct = assigner.direct_effects(windows.features[:, explained], windows.contrasts[:, explained])
    errors = (residual, residual.detach() - shares.sum(-1), windows.deltas - direct)
    baseline_loss, attention_loss, direct_loss = ((error.square() * windows.valid).mean() for error in errors)
    return Loss(baseline_loss + attention_loss + direct_loss, {"loss_credit": attention_loss})


@dataclass
class Attribution:
    """Where the rewards of a rollout would go, in the units in which the assigner was given them.

    :param received: By each step of history and rollout, shape ``(horizon - 1 + T, N)``.
    :param given: By each step of the rollout, shape ``(T, N)``. It sums to the same as ``received``.
    :param lags: The mean lag under each step's attention, shape ``(T, N)``.
    :param residuals: What the baseline leaves of each reward, shape ``(T, N)``.
    """

    received: th.Tensor
    given: th.Tensor
    lags: th.Tensor
    residuals: th.Tensor


@th.no_grad()
def attribute(assigner: CreditAssigner, windows: Windows) -> Attribution:
    """Share out, by attention, the part of each reward that the choice of earlier actions explains.

    That part is zero on average, so moving it changes no policy's return, only how soon each action hears of its
    effect. The rest of a reward, and any constant in it, stays with the step that earned it.
    """
    tables = th.zeros(4, len(windows.flat.features), device=windows.rows.device)
    received, given, lags, residuals = tables
    lag_of = window_lags(windows.chunk, windows.span, tables.device).float()
    for rows in windows.rows.split(
        max(1, (GPU_PIECE_VALUES if tables.is_cuda else PIECE_VALUES) // (windows.span * CHUNK))
    ):
        piece, explained = cut_windows(windows.flat, rows, windows.horizon), rows[:, : windows.chunk]
        baseline, weights, shares = explain(assigner, piece)
        received.index_add_(0, rows.flatten(), (piece.valid.unsqueeze(1) @ shares).flatten())
        given[explained] = shares.sum(-1) * piece.valid
        lags[explained] = (weights * lag_of).sum(-1)
        residuals[explained] = (piece.rewards - baseline) * piece.valid
    tables = tables.view(4, -1, windows.n_envs).double()
    return Attribution(tables[0, : windows.horizon - 1 + windows.n_steps], *tables[1:, : windows.n_steps])
