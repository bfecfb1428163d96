"""What the experience buffer is kept in: queues of rows, and frames that stacked observations share."""

import math

import torch as th

from sb3_kindle.layout import Field

# Pairs of observations from which the size of a frame is found.
SAMPLE_PAIRS = 16
# The origin of a float64 value follows from about this many planes of a batch, and this quantile of their deviations.
ORIGIN_SAMPLE_SIZE = 64
SPREAD_QUANTILE = 0.9
# At this many spreads from its origin, a float32 offset still resolves 1/2048 of the spread.
MAX_ORIGIN_DISTANCE = 4096


class Ring:
    """Rows are numbered in the order of their coming, and those from ``start`` up to ``end`` are held.

    The tensor grows as it fills, so a short life never takes the memory of a long one.

    :param like: Gives the rows' shape, dtype and device.
    """

    def __init__(self, like: th.Tensor) -> None:
        self.rows = like.new_zeros(1, *like.shape[1:])
        self.start = self.end = 0

    def __len__(self) -> int:
        return self.end - self.start

    def __getitem__(self, numbers: th.Tensor) -> th.Tensor:
        return self.rows.index_select(0, numbers.flatten() % len(self.rows)).unflatten(0, numbers.shape)

    def add_at(self, numbers: th.Tensor, values: th.Tensor) -> None:
        self.rows.index_add_(0, numbers % len(self.rows), values)

    def held(self) -> th.Tensor:
        """A copy of all rows, the oldest first."""
        return self[th.arange(self.start, self.end, device=self.rows.device)]

    def append(self, rows: th.Tensor, most: int) -> None:
        """Add up to ``most`` rows. The oldest give way, so that no more than that are held."""
        self.start = max(self.start, self.end + len(rows) - most)
        if (needed := len(self) + len(rows)) > len(self.rows):
            rows, self.end = th.cat([self.held(), rows]) if len(self) else rows, self.start
            self.rows = self.rows.new_empty(min(needed + needed // 4, most), *rows.shape[1:])
        first = self.end % len(self.rows)
        n_fitting = min(len(rows), len(self.rows) - first)  # the rest wrap round
        self.rows[first : first + n_fitting], self.rows[: len(rows) - n_fitting] = rows[:n_fitting], rows[n_fitting:]
        self.end += len(rows)


class FrameStore:
    """A stream of *planes*. An observation is ``depth`` consecutive ones.

    The planes of an image are its channels, or the frames of a 4-D stack. Any other field is one plane. Where an
    observation is the one before it moved on by a frame, the two overlap. That is found from the values, so it holds
    for every way of stacking, and loses nothing.

    Planes have the field's dtype, except that float64 is stored in half the memory, as float32 offsets from ``origin``.
    """

    def __init__(self, field: Field, device: th.device) -> None:
        self.field = field
        self.axis = -1 if field.is_image and len(field.shape) == 3 and not field.channels_first else 1
        empty = self._as_planes(th.zeros(0, *field.shape, dtype=field.torch_dtype, device=device))
        self.origin: th.Tensor | None = None
        if empty.dtype == th.float64:
            self.origin = empty.new_zeros(empty.shape[2:])
            empty = empty.float()
        self.depth = empty.shape[1]
        self.planes = Ring(empty[:, 0])
        self.plane_bytes = math.prod(empty.shape[2:]) * empty.itemsize

    @property
    def least_bytes(self) -> int:
        """What an observation adds at the least: one plane, or three that are likely to be colours."""
        return self.plane_bytes * (1 if self.depth % 3 else 3)

    def _as_planes(self, observations: th.Tensor) -> th.Tensor:
        return observations.movedim(self.axis, 1) if self.field.is_image else observations.unsqueeze(1)

    def __getitem__(self, first_planes: th.Tensor) -> th.Tensor:
        """Observations ``(B, ...)`` from the number of the first plane of each."""
        planes = self.planes[first_planes[:, None] + th.arange(self.depth, device=first_planes.device)]
        if self.origin is not None:
            planes = planes.double() + self.origin
        return planes.movedim(1, self.axis).contiguous() if self.field.is_image else planes[:, 0]

    def add(self, observations: th.Tensor, follows: th.Tensor, most_planes: int) -> th.Tensor:
        """Append observations, and return the number of the first plane of each.

        :param follows: True for an observation that came straight after the one before it.
        """
        stacks, n_new = self._as_planes(observations), th.full_like(follows, self.depth, dtype=th.int64)

        def overlap(rows: th.Tensor, shift: int) -> th.Tensor:
            return (stacks[rows, :-shift] == stacks[rows - 1, shift:]).flatten(1).all(1)

        if shifts := [shift for shift in range(1, self.depth) if self.depth % shift == 0]:
            rows = follows.nonzero()[:, 0]
            sample = rows[:: len(rows) // SAMPLE_PAIRS + 1]
            shift = max(shifts, key=lambda shift: (self.depth - shift) * int(overlap(sample, shift).sum()))
            n_new[rows[overlap(rows, shift)]] = shift
        new = stacks[th.arange(self.depth, device=follows.device) >= self.depth - n_new[:, None]]
        first_planes = self.planes.end + n_new.cumsum(0) - self.depth
        if self.origin is not None:
            self.origin = self._move_origin(self.origin, new)
            new = (new - self.origin).float()
        for piece in new.split(most_planes):
            self.planes.append(piece, most_planes)
        return first_planes

    def _move_origin(self, origin: th.Tensor, planes: th.Tensor) -> th.Tensor:
        """Return an origin from which float32 resolves new ``planes``, and convert the stored offsets to it."""
        sample = planes[:: len(planes) // ORIGIN_SAMPLE_SIZE | 1]
        median = sample.median(0).values
        spread = (sample - median).abs().kthvalue(math.ceil(SPREAD_QUANTILE * len(sample)), dim=0).values
        is_far = (median - origin).abs() > MAX_ORIGIN_DISTANCE * spread
        if len(self.planes):
            is_far &= spread > 0  # one constant batch is no reason to round the stored values again
            columns = is_far.flatten().nonzero()[:, 0]
            rows = self.planes.rows.view(len(self.planes.rows), -1)
            rows[:, columns] = (rows[:, columns] + (origin - median).flatten()[columns]).float()
        return median.where(is_far, origin)
