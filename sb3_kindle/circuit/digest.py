"""The frozen summary of an observation: a cell for novelty to count, and a bucket for order."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from gymnasium import spaces

from sb3_kindle.arrays import library_of, zeros_beside
from sb3_kindle.circuit.grid import EXACT_LEVELS, Cuts
from sb3_kindle.circuit.kernels import mix
from sb3_kindle.circuit.stateful import Stateful
from sb3_kindle.circuit.team import everyone, members, teams, wide_kernel
from sb3_kindle.jit import Array, compiled
from sb3_kindle.layout import Field, Layout

BUCKET_AXES = 4
BUCKET_EDGES = (-0.5, 0.0, 0.5)
N_BUCKETS = (len(BUCKET_EDGES) + 1) ** BUCKET_AXES
# Real values are cut on a grid. Beyond this many axes every state would have a cell to itself, so they are projected.
CELL_AXES = 8
# Intervals along one axis of that grid, by its number of axes.
INTERVALS = (0, 64, 20, 12, 8, 6, 5, 5, 5)
# A picture counts as a grid of this many patches a side, each with this many levels of brightness.
PATCHES = 10
SHADES = 8


@lru_cache(maxsize=256)
@compiled
def _column_salts(salt: int, n_columns: int) -> Array:
    return np.array([mix(column, salt) for column in range(n_columns)])


@wide_kernel
def _add_symbols(symbols: Array, ignored: Array, salts: Array, cells: Array, axes: Array) -> None:
    """Fold integers ``(T * N, K)`` into ``cells (T * N,)``, exactly, and into ``axes (T * N, 4)``.

    Each hash also serves as the row of a random map that the symbol's one-hot code would pick.

    :param ignored: Which values do not count towards the cell, shape ``(T, K)``. All count towards the bucket.
    """
    gain = math.sqrt(12.0 / symbols.shape[1])  # uniform values then sum to variance 1
    for row in everyone(symbols.shape[0]):
        left_out = ignored[row * len(ignored) // len(symbols)]
        for column in range(symbols.shape[1]):
            bits = mix(np.int64(symbols[row, column]), salts[column])
            if not left_out[column]:
                cells[row] += bits
            for axis in range(BUCKET_AXES):
                axes[row, axis] += gain * (((bits >> np.uint64(16 * axis)) & np.uint64(0xFFFF)) / 65535.0 - 0.5)


@compiled
def _half_asinh(value: float) -> float:
    """The maths library takes three times as long over this."""
    return math.copysign(0.5 * math.log(abs(value) + math.sqrt(value * value + 1.0)), value)


@wide_kernel
def _project_reals(values: Array, extent: Array, projection: Array, axes: Array) -> None:
    """Fold real values ``(M, K)`` into ``axes (M, 4)``.

    :param extent: Rows of middle, half-width and a flag for bounded values, shape ``(3, K)``.
    """
    for row in everyone(len(values)):
        for column in range(values.shape[1]):
            scaled = (values[row, column] - extent[0, column]) / extent[1, column]
            token = min(max(scaled, -2.0), 2.0) if extent[2, column] != 0 else _half_asinh(scaled)
            for axis in range(BUCKET_AXES):
                axes[row, axis] += token * projection[column, axis]


@wide_kernel
def _add_reals(
    values: Array,
    origins: Array,
    half_widths: Array,
    exact: Array,
    logarithmic: Array,
    ignored: Array,
    projection: Array,
    salts: Array,
    cell_axes: Array,
    cells: Array,
) -> None:
    """Fold real values ``(T, N, K)`` into ``cells (T * N,)``. An exact value counts without taking up an axis.

    :param projection: Onto the bucket axes, then the cell axes; the last row is an offset. Shape ``(K + 1, 12)``.
    :param cell_axes: Zeros to work in, shape ``(T * N, 8)``.
    """
    for t in teams(values.shape[0]):
        n_smooth = 0
        for column in range(values.shape[2]):
            n_smooth += 0 if exact[t, column] or ignored[t, column] else 1
        n_axes = min(n_smooth, CELL_AXES)
        gain = INTERVALS[n_axes] / 2 / (math.sqrt(1.0 * n_smooth) if n_smooth > CELL_AXES else 1.0)
        for env_index in members(values.shape[1]):
            row, rank, cell = t * values.shape[1] + env_index, 0, np.uint64(0)
            for column in range(values.shape[2]):
                if ignored[t, column]:
                    continue
                token = (values[t, env_index, column] - origins[t, column]) / half_widths[t, column]
                token = _half_asinh(token) if logarithmic[column] != 0 else min(max(token, -1e12), 1e12)
                if exact[t, column]:
                    cell += mix(np.int64(np.floor(token * EXACT_LEVELS + 0.5)), salts[CELL_AXES + column])
                elif n_smooth > CELL_AXES:
                    for axis in range(CELL_AXES):
                        cell_axes[row, axis] += token * projection[column, BUCKET_AXES + axis]
                else:
                    cell_axes[row, rank] = token
                    rank += 1
            for axis in range(n_axes):
                offset = projection[len(projection) - 1, BUCKET_AXES + axis]
                cell += mix(np.int64(np.floor(gain * cell_axes[row, axis] + offset)), salts[axis])
            cells[row] += cell


@wide_kernel
def _shade(pictures: Array, depth: int, low: float, high: float, band_sums: Array, levels: Array) -> None:
    """Mean brightness of each patch as a level, shape ``(M, PATCHES ** 2)``.

    :param pictures: Shape ``(M, planes, H, W * depth)``, where ``depth`` is the number of channels if they come last.
    :param band_sums: Zeros to work in, shape ``(M * PATCHES, W * depth)``.
    """
    n_pictures, n_planes, height, row_size = pictures.shape
    for number in everyone(n_pictures * PATCHES):
        picture, band, sums = number // PATCHES, number % PATCHES, band_sums[number]
        top, bottom = band * height // PATCHES, (band + 1) * height // PATCHES
        for plane in range(n_planes):
            for line in range(top, bottom):
                row = pictures[picture, plane, line]
                for place in range(row_size):
                    sums[place] += np.float32(row[place])
        for patch in range(PATCHES):
            left, right = patch * (row_size // depth) // PATCHES, (patch + 1) * (row_size // depth) // PATCHES
            total = 0.0
            for place in range(left * depth, right * depth):
                total += sums[place]
            mean = total / ((right - left) * depth * n_planes * (bottom - top))
            levels[picture, band * PATCHES + patch] = np.int64(SHADES * (mean - low) / (high - low))


def _shades(pictures: Array, field: Field, low: float, high: float) -> Array:
    """For flat pictures ``(M, K)``."""
    depth, (_, height, width) = 1 if field.channels_first else field.shape[-1], field.image_shape
    band_sums = zeros_beside(pictures, (len(pictures) * PATCHES, width * depth), np.float32)
    levels = zeros_beside(pictures, (len(pictures), PATCHES**2), np.int64)
    _shade(pictures.reshape(len(pictures), -1, height, width * depth), depth, low, high, band_sums, levels)
    return levels


@wide_kernel
def _find_buckets(axes: Array, limits: Array, buckets: Array) -> None:
    """Quantise ``tanh`` of each axis, by comparing the axis itself with the edges' inverse ``tanh``."""
    for row in everyone(len(axes)):
        bucket = 0
        for axis in range(BUCKET_AXES):
            bucket *= len(limits) + 1
            for edge in range(len(limits)):
                bucket += 1 if axes[row, axis] > limits[edge] else 0
        buckets[row] = bucket


def _real_projection(size: int, rng: np.random.Generator) -> np.ndarray:
    # Scaled values rarely fill their bounds, so the bucket map has a gain of 2.
    onto_buckets = 2 * rng.normal(size=(size, BUCKET_AXES)) / math.sqrt(size)
    onto_cells = rng.normal(size=(size, CELL_AXES))
    offsets = np.r_[np.zeros(BUCKET_AXES), rng.uniform(size=CELL_AXES)]
    return np.vstack([np.hstack([onto_buckets, onto_cells]), offsets])


def is_real(field: Field) -> bool:
    """Whether its values are cut on a grid, as opposed to being symbols or a picture."""
    return field.dtype.kind == "f" and not (field.is_picture and len(field.shape) == 3)


class Digest(Stateful):
    """Maps observations to cells and buckets. Nothing in it changes after birth.

    Integers are told apart exactly, real values on a grid, and pictures by a coarse copy of them.
    """

    _not_saved = ("layout",)

    def __init__(self, space: spaces.Space, rng: np.random.Generator) -> None:
        self.layout = Layout(space)
        fields = self.layout.fields
        self.edges = np.array(BUCKET_EDGES)
        self.salts = [int(salt) for salt in rng.integers(2**62, size=len(fields))]
        self.extents = [np.array(field.extent()) if is_real(field) else None for field in fields]
        self.projections = [None if rows is None else _real_projection(rows.shape[1], rng) for rows in self.extents]
        self.brightness = [
            (float(middle.min() - half.max()), float(middle.max() + half.max()))
            for middle, half, _ in (field.extent() for field in fields)
        ]

    def __call__(
        self, shape: tuple[int, int], findings: Sequence[tuple[np.ndarray, Cuts, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cells (64-bit hashes) and buckets (below ``N_BUCKETS``) of a batch of shape ``(T, N)``.

        :param findings: For each field, its values ``(T, N, K)``, its grid, and which values are ignored, ``(T, K)``.
        """
        n_rows, zeros = shape[0] * shape[1], partial(zeros_beside, findings[0][0])
        cells, buckets, axes = zeros((n_rows,), np.uint64), zeros((n_rows,), np.int64), zeros((n_rows, BUCKET_AXES))
        for number, (values, cuts, ignored) in enumerate(findings):
            extent, projection, field = self.extents[number], self.projections[number], self.layout.fields[number]
            is_shaded = extent is None and field.is_picture
            salts = _column_salts(self.salts[number], PATCHES**2 if is_shaded else CELL_AXES + field.size)
            if extent is not None and projection is not None:
                _project_reals(values.reshape(n_rows, -1), extent, projection, axes)
                grid = (cuts.origins, cuts.half_widths, cuts.exact, cuts.logarithmic)
                _add_reals(values, *grid, ignored, projection, salts, zeros((n_rows, CELL_AXES)), cells)
            elif is_shaded:
                shades = _shades(values.reshape(n_rows, -1), field, *self.brightness[number])
                _add_symbols(shades, zeros((1, PATCHES**2), bool), salts, cells, axes)
            else:
                _add_symbols(values.reshape(n_rows, -1), ignored, salts, cells, axes)
        _find_buckets(axes, library_of(self.edges).arctanh(self.edges), buckets)
        return cells.reshape(shape), buckets.reshape(shape)
