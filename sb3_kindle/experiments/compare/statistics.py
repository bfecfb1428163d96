"""Interquartile means with bootstrap intervals, as Agarwal et al. (2021) recommend for few seeds."""

from collections.abc import Sequence

import numpy as np

from sb3_kindle.integrations.extras import require

stats = require("scipy.stats", "zoo")

RESAMPLES = 2000


def _pooled_iqm(*strata: np.ndarray, axis: int) -> np.ndarray:
    return stats.trim_mean(np.concatenate(strata, axis), 0.25, axis)


def iqm_with_interval(strata: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of the middle half of all runs, and the 95% percentile interval of a stratified bootstrap.

    :param strata: Scores of shape ``(points, seeds)`` for each env. Seeds are resampled within their env.
    :return: The mean and the interval's two ends, shape ``(3, points)``. The ends are NaN if an env has one seed, and
        all three are NaN at a point where a run has no score yet.
    """
    known = np.isfinite(np.concatenate(strata, axis=-1)).all(axis=-1)
    strata, rows = [stratum[known] for stratum in strata], np.full((3, len(known)), np.nan)
    if known.any():
        rows[0, known] = _pooled_iqm(*strata, axis=-1)
    if known.any() and min(stratum.shape[-1] for stratum in strata) > 1:
        result = stats.bootstrap(strata, _pooled_iqm, n_resamples=RESAMPLES, axis=-1, method="percentile", rng=0)
        rows[1:, known] = result.confidence_interval
    return rows
