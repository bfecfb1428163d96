"""Real values less their mean, over their standard deviation, whatever their units and offsets."""

import numpy as np
import torch as th
from torch import nn

from sb3_kindle import config
from sb3_kindle.arrays import may_be_any
from sb3_kindle.layout import Field
from sb3_kindle.stats import RunningMoments

# A batch has left a value's usual range if this share of it has. The rest of a first batch may be outliers.
BULK = 0.9
# Early in life, a batch of this many steps that varies this many times less than those before shows them as outliers.
LEAST_BATCH, OUTLIER_FACTOR = 32, 300.0
# The bulk of a larger batch is found from about this many of its steps.
MOST_SAMPLED = 4096
# A standard deviation below this fraction of the mean is rounding error.
FLOAT32_RESOLUTION = 1e-6
FLOAT64_RESOLUTION = 1e-14


class Standardiser(nn.Module):
    """The statistics cover the whole life in one env. Bounds would not do: they are often infinite or loose.

    An outlier counts as ``OBSERVATION_CLIP`` standard deviations at most. While whole batches lie beyond that, they are
    set aside. If the value comes back they join the statistics, and if it stays away they replace them.

    :param per_channel: Keep one mean for each channel of an image, rather than for each value.
    """

    def __init__(self, field: Field, per_channel: bool = False) -> None:
        super().__init__()
        self.width, self.shape = field.size, field.shape
        self.pooled_axes = ((-2, -1) if field.channels_first else (-3, -2)) if per_channel else ()
        # Whole numbers have a unit of their own, and a rare flag among them should not be blown up.
        self.least_std = 0.0 if field.dtype.kind == "f" else 0.5
        self.is_64_bit = field.dtype.itemsize == 8
        self.resolution = FLOAT64_RESOLUTION if self.is_64_bit else FLOAT32_RESOLUTION
        middle, half, _ = field.extent()
        self.moments, self.set_aside = RunningMoments(field.size), RunningMoments(field.size)
        # For a value that has not varied yet.
        self.default_std = nn.Buffer(th.tensor(self.least_std or np.minimum(half, 1.0)), persistent=False)
        self.shift = nn.Buffer(th.tensor(-middle / half, dtype=th.float32))
        self.gain = nn.Buffer(th.tensor(1 / half, dtype=th.float32))

    def forward(self, values: th.Tensor) -> th.Tensor:
        rows = values if values.shape[1:] == (self.width,) else values.reshape(-1, self.width)
        shift: th.Tensor = self.shift
        if self.is_64_bit:
            # The mean is 0 until there are statistics. From then on it replaces the shift, which is only float32.
            rows = (rows.double() - self.moments.mean).float()
            shift = shift.masked_fill(self.moments.count > 0, 0.0)
        return th.addcmul(shift, rows, self.gain).clamp_(-config.OBSERVATION_CLIP, config.OBSERVATION_CLIP)

    def observe(self, values: th.Tensor) -> None:
        """Add a batch to the statistics."""
        values, moments, aside = values.reshape(-1, self.width).double(), self.moments, self.set_aside
        centre: th.Tensor = moments.mean
        reach, is_new = config.OBSERVATION_CLIP / self.gain.double(), moments.count == 0
        far = is_new | (((values - centre).abs() > reach).sum(0) > BULK * len(values))
        if may_be_any(far):
            sample = values[:: len(values) // MOST_SAMPLED | 1]  # an odd stride meets every env of 2, 4, 8, ...
            median = sample.median(0).values
            distance = (sample - median).abs().kthvalue(max(1, int(BULK * len(sample))), dim=0).values
            centre = median.where(far, centre)
            reach = (config.OBSERVATION_CLIP * self._usable(distance, median)).where(far, reach)
        values = values.clamp(centre - reach, centre + reach)
        mean = self._pooled(values.mean(0))
        aside.merge(mean, self._pooled((values - mean).square_().mean(0)), len(values))

        long_enough = max(config.SHIFT_STEPS, config.SHIFT_ROLLOUTS * len(values))
        moved = far & (aside.count >= long_enough)
        if len(values) >= LEAST_BATCH:
            young = moments.count <= long_enough
            varies = aside.std > self.resolution * aside.mean.abs()
            moved |= young & ~far & varies & (OUTLIER_FACTOR * aside.std < moments.std)
        joins = moved | is_new | ~far
        moments.count.mul_(~moved)
        moments.merge(aside.mean, aside.variance, aside.count * joins)
        aside.count.mul_(~joins)
        self.gain.copy_(1 / self._usable(moments.std, moments.mean))
        self.shift.copy_(-moments.mean * self.gain)

    def _usable(self, std: th.Tensor, mean: th.Tensor) -> th.Tensor:
        """A value that varies by no more than its dtype's rounding error counts as constant."""
        rounding = self.resolution * mean.abs() + 1e-20
        return std.where(std > rounding, self.default_std.maximum(rounding)).clamp(min=self.least_std)

    def _pooled(self, statistic: th.Tensor) -> th.Tensor:
        if not self.pooled_axes:
            return statistic
        return statistic.view(self.shape).mean(self.pooled_axes, keepdim=True).expand(self.shape).flatten()
