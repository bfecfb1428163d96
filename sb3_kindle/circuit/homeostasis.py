"""The drive to keep bodily variables in their comfort bands, and what it costs to end outside them."""

from collections.abc import Sequence

import numpy as np

from sb3_kindle import config
from sb3_kindle.arrays import zeros_beside
from sb3_kindle.circuit.drive import Drive, Reading, Steps
from sb3_kindle.circuit.kernels import soften, track_row
from sb3_kindle.circuit.needs import HomeostaticVariable
from sb3_kindle.circuit.team import kernel, members
from sb3_kindle.jit import Array, compiled

RAW, PAYABLE, ENDING, SCRATCH = range(4)


@compiled
def _deviation(needs: Array, bands: Array) -> float:
    total = 0.0
    for variable in range(len(bands)):
        target, below, above, scale = bands[variable, 0], bands[variable, 1], bands[variable, 2], bands[variable, 3]
        offset = needs[variable] - target
        excess = max(offset - above, -offset - below)
        # A float32 reading of the band's very edge is inside the band.
        if excess > 1e-7 * (abs(target) + min(below, above)):
            total += excess / scale
    return total


@kernel
def _deviate(
    needs: Array,
    bands: Array,
    terminated: Array,
    valid: Array,
    usual: Array,
    steps_lost: float,
    frozen: bool,
    results: Array,
) -> None:
    mean, distance = usual[0], usual[1]
    for t in range(len(valid)):
        tracked = results[SCRATCH, t]
        for env_index in members(len(tracked)):
            raw = _deviation(needs[t, env_index], bands)
            deviation = soften(raw)
            results[RAW, t, env_index], results[PAYABLE, t, env_index] = 0.0 - raw, -deviation
            if terminated[t, env_index] and deviation > 0:
                bad_moment = mean[0] + config.BAD_MOMENT * distance[0]
                results[ENDING, t, env_index] = -config.DEATH_MARGIN * steps_lost * max(deviation, bad_moment)
            tracked[env_index] = min(deviation, max(config.LINEAR_RANGE, 2 * mean[0]))
        if frozen:
            continue
        track_row(mean, tracked, valid[t], config.DEVIATION_WINDOW)
        for env_index in members(len(tracked)):
            tracked[env_index] = abs(tracked[env_index] - mean[0])
        track_row(distance, tracked, valid[t], config.DEVIATION_WINDOW)


class Homeostasis(Drive):
    """Raw value: ``−Σ max(0, low − value, value − high) / scale``.

    It is never positive, so an ending worth 0 would teach the agent to die early. An unhealthy ending is absorbing
    instead: it costs twice the larger of the last deviation and that of a bad moment, for ever. A healthy ending is
    free, and a time limit is no ending.
    """

    name = "homeo"
    centred = False
    _not_saved = ("weight", "bands")  # settings, which a loaded model may change

    def __init__(self) -> None:
        super().__init__()
        self.usual = np.zeros((2, 2))  # running means of the deviation and of its distance from that mean

    def configure(self, variables: Sequence[HomeostaticVariable]) -> None:
        """Set the comfort bands."""
        self.bands = np.array([variable.band for variable in variables]).reshape(-1, 4)

    def read(self, steps: Steps) -> Reading:
        return self.evaluate(steps.needs, steps.terminated, steps.valid, steps.steps_lost, steps.frozen)

    def evaluate(self, values: Array, terminated: Array, valid: Array, steps_lost: float, frozen: bool) -> Reading:
        """The reading for the variables' ``values``, shape ``(T, N, n_variables)``."""
        results = zeros_beside(valid, (4, *valid.shape))
        _deviate(values, self.bands, terminated, valid, self.usual, steps_lost, frozen, results)
        return Reading(results[RAW], results[PAYABLE], results[ENDING])
