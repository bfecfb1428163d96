"""What a recurrent policy remembers of its episode."""

import math

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_kindle import config
from sb3_kindle.models.layers import xavier_linear


def _times(left: tuple[th.Tensor, th.Tensor], right: th.Tensor) -> th.Tensor:
    """The complex product. ``right`` and the result hold the real parts and then the imaginary ones."""
    real, imaginary = right.chunk(2, dim=-1)
    return th.cat([left[0] * real - left[1] * imaginary, left[0] * imaginary + left[1] * real], dim=-1)


class Memory(nn.Module):
    """A linear recurrent unit (Orvieto et al., 2023): ``h[t] = a · h[t − 1] + W e[t] − m · W e[t − 1]``.

    Each of its complex values fades and turns at a rate of its own, so together they hold both what happened and how
    long ago. z is the embedding ``e`` plus a small network's reading of ``h``. For half of the values ``m`` is 1, so
    they sum changes, and these are read in units of the env's usual step. A velocity, which is a tiny difference
    between two positions, is then as easy to read as a card that was shown. Being linear, a whole sequence takes one
    matrix product, where an LSTM would take a loop over its steps.

    The carried state is ``a · h − m · W e``, with the real parts first. It is exactly zero at an episode's start.
    """

    def __init__(self, latent_dim: int, size: int, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        spans = th.logspace(0, math.log10(config.LONGEST_MEMORY_SPAN), size)
        self.fade_logit = nn.Parameter(th.logit(1 / spans / config.FASTEST_FADE))
        # Every other value starts out not turning, and so keeps a fact whenever it was seen.
        self.turn = nn.Parameter(math.pi * th.rand(size) * (th.arange(size) % 2))
        self.of_changes = nn.Buffer((th.arange(size) % 4 < 2).float().repeat(2), persistent=False)
        self.write = nn.Linear(latent_dim, 2 * size, bias=False)
        nn.init.normal_(self.write.weight, std=latent_dim**-0.5)
        self.read = nn.Sequential(xavier_linear(2 * size, size), activation_fn(), xavier_linear(size, latent_dim))

    def _fade(self) -> th.Tensor:
        """``−ln |a|``. Its upper limit keeps ``a`` to the power of minus a sequence's length within float32."""
        return config.FASTEST_FADE * self.fade_logit.sigmoid()

    def _powers(self, exponents: th.Tensor | float) -> tuple[th.Tensor, th.Tensor]:
        size, angle = (-exponents * self._fade()).exp(), exponents * self.turn
        return size * angle.cos(), size * angle.sin()

    def _latents(self, embeddings: th.Tensor, hidden: th.Tensor, step_rms: th.Tensor) -> th.Tensor:
        gain = (1e-8 - th.expm1(-2 * self._fade())).sqrt().repeat(2)  # √(1 − |a|²) evens out the values' variance
        return F.layer_norm(embeddings + self.read(hidden * gain / step_rms**self.of_changes), embeddings.shape[-1:])

    def forward(self, embeddings: th.Tensor, states: th.Tensor, step_rms: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """One step: z and the new states, from embeddings ``(..., latent_dim)`` and the states before it."""
        written = self.write(embeddings)
        hidden = states + written * (1 - self.of_changes * (states == 0).all(-1, keepdim=True))
        carried = _times(self._powers(1.0), hidden) - self.of_changes * written
        return self._latents(embeddings, hidden, step_rms), carried

    def unroll(self, embeddings: th.Tensor, recorded: th.Tensor, step_rms: th.Tensor) -> th.Tensor:
        """z for sequences ``(B, L, latent_dim)``, with gradients through time: ``h[t] = a^t · Σ a^−s · input[s]``.

        :param recorded: The state before each step, as it was while acting. It gives each sequence its start, and
            shows where a new episode begins.
        """
        steps = th.arange(embeddings.shape[1], device=embeddings.device, dtype=embeddings.dtype)[:, None]
        starts, written = (recorded == 0).all(-1), self.write(embeddings)
        episodes = starts.cumsum(1)  # (B, L)
        visible = (episodes[:, :, None] == episodes[:, None, :]) & (steps >= steps.T)  # (B, L, L)
        before = th.cat([recorded[:, :1], -self.of_changes * written[:, :-1]], dim=1)
        inputs = written + before.where(~starts[..., None], -self.of_changes * written)
        sums = visible.to(inputs.dtype) @ _times(self._powers(-steps), inputs)
        return self._latents(embeddings, _times(self._powers(steps), sums), step_rms)
