"""Where the credit assigner looks when the agent stands at KeyToDoor's door."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import SEEDS
from sb3_kindle import Kindle
from sb3_kindle.envs.key_to_door import KEY_STEP
from sb3_kindle.learner.credit_loss import cut_windows, explain
from sb3_kindle.models.credit import window_lags

HORIZON_BY_LENGTH = {20: 64, 60: 64, 120: 128}
EPISODES, WINDOW = 1000, 50


class _AtTheDoor(BaseCallback):
    """Keeps the attention of each episode's last step, by lag."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.attention: list[np.ndarray] = []

    def _on_step(self) -> bool:
        return True

    @th.no_grad()
    def _on_rollout_end(self) -> None:
        windows = self.model._rollout.credit.windows
        batch = cut_windows(windows.flat, windows.rows, windows.horizon)
        weights = explain(self.model.policy.credit_assigner, batch).weights
        lags = window_lags(windows.chunk, windows.span, weights.device).clamp(min=0)
        for window, step in (batch.ages == self.length - 1).nonzero():
            self.attention.append(np.bincount(lags[step], weights[window, step])[: self.length])


def watch(length: int, seed: int) -> dict[str, Any]:
    env = make_vec_env("Kindle/KeyToDoor-v0", 8, seed, env_kwargs={"length": length})
    model = Kindle("MlpPolicy", env, seed=seed, extrinsic_weight=1, credit_horizon=HORIZON_BY_LENGTH[length])
    model.learn(EPISODES * length, door := _AtTheDoor(length), log_interval=None)
    first, last, delay = np.array(door.attention[:8]), np.array(door.attention[-WINDOW:]), length - 1 - KEY_STEP
    return {
        "Mean lag at the start": (first @ np.arange(length)).mean(),
        "At the end": (last @ np.arange(length)).mean(),
        "Attention on the key": last[:, delay].mean(),
        "Episodes where it peaks there": np.mean(last.argmax(1) == delay),
    }


def main() -> None:
    th.set_num_threads(1)
    for length in HORIZON_BY_LENGTH:
        results = [watch(length, seed) for seed in SEEDS]
        print(f"Length {length}, with a true delay of {length - 1 - KEY_STEP}")
        for name in results[0]:
            print(f"  {name}:", *(f"{result[name]:.3g}" for result in results))


if __name__ == "__main__":
    main()
