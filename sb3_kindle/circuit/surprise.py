"""The drive towards what the world model gets wrong."""

import numpy as np

from sb3_kindle import config
from sb3_kindle.circuit.drive import Drive, Reading, Steps
from sb3_kindle.circuit.kernels import track_row
from sb3_kindle.circuit.team import kernel, members
from sb3_kindle.jit import Array


@kernel
def _excess_error(
    error: Array, expected: Array, valid: Array, usual: Array, peak: Array, frozen: bool, excess: Array
) -> None:
    for t in range(len(error)):
        if not frozen:
            track_row(usual, error[t], valid[t], config.SURPRISE_WINDOW)
            # A mean of the first few errors is too noisy to stand as the peak for ever.
            peak[0] = max(peak[0], usual[0]) if usual[1] == config.SURPRISE_WINDOW else usual[0]
        for env_index in members(valid.shape[1]):
            if valid[t, env_index] and peak[0] > 0:
                excess[t, env_index] = (error[t, env_index] - expected[t, env_index]) / peak[0]


class Surprise(Drive):
    """Raw value: ``‖predicted z − next z‖``.

    Only the error beyond what the world model expected is paid, so noise that it has come to expect earns nothing on
    average. The unit is the highest running mean of the error so far: once the drive has faded, it stays faded.
    """

    name = "surprise"

    def __init__(self) -> None:
        super().__init__()
        self.usual = np.zeros(2)
        self.peak = np.zeros(1)

    def read(self, steps: Steps) -> Reading:
        excess = steps.zeros()
        _excess_error(steps.error, steps.expected_error, steps.valid, self.usual, self.peak, steps.frozen, excess)
        return Reading(steps.error, excess)
