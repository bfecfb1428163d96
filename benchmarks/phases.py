"""One life in a garden whose gate opens halfway: what novelty and order pay, and what the agent does meanwhile."""

import argparse

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import SEEDS
from sb3_kindle import Kindle

N_ENVS, LANE, OPENS_AT, SPAN = 8, 30, 160_000, 16_000


class Phases(BaseCallback):
    """Prints a row for each span. A centred drive pays about 0 on average, so its pull is its standard deviation."""

    def _on_training_start(self) -> None:
        self.steps: list[tuple[float, bool]] = []
        self.pulls: list[list[float]] = []
        print("| Steps | `paid_novelty` | `paid_order` | Clean beds | Time in the lane |\n|---|---|---|---|---|")

    def _on_step(self) -> bool:
        in_lane = self.locals["new_obs"][:, :LANE].any(1)
        self.steps += zip((info["tidy"] for info in self.locals["infos"]), in_lane, strict=True)
        return True

    def _on_rollout_end(self) -> None:
        self.pulls.append([self.model.last_steps.columns[key].std() for key in ("paid_novelty", "paid_order")])
        if len(self.steps) >= SPAN:
            (novelty, order), (tidy, away) = np.mean(self.pulls, 0), np.mean(self.steps, 0)
            print(
                f"| {self.num_timesteps // 1000}k | {novelty:.5f} | {order:.5f} | {tidy:.2f} | {away:.2f} |", flush=True
            )
            self.steps, self.pulls = [], []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEEDS[0])
    th.set_num_threads(1)
    env = make_vec_env("Kindle/Garden-v0", N_ENVS, env_kwargs={"opens_after": OPENS_AT // N_ENVS, "lane": LANE})
    Kindle("MlpPolicy", env, compile=True, seed=parser.parse_args().seed).learn(2 * OPENS_AT, Phases())


if __name__ == "__main__":
    main()
