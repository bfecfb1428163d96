"""Does the world model learn from a cold start, and do the drives carry information?"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import SEEDS
from sb3_kindle import Kindle

DRIVES = ("reward_surprise", "reward_novelty", "reward_homeo", "reward_order")
STEPS, PARTS, STRETCH = 10_000, 5, 20


class _Recorder(BaseCallback):
    def _init_callback(self) -> None:
        self.tables: list[dict[str, np.ndarray]] = []
        self.energy: list[float] = []

    def _on_step(self) -> bool:
        self.energy.append(self.locals["infos"][0].get("energy", 1.0))
        return True

    def _on_rollout_end(self) -> None:
        self.tables.append(self.model.last_steps.columns)

    def column(self, key: str) -> np.ndarray:
        return np.concatenate([table[key] for table in self.tables]).ravel()[:STEPS]


def measure(env_id: str, seed: int) -> dict[str, Any]:
    """Each error is taken on a step before the world model has learned from it."""
    Kindle("MlpPolicy", env_id, seed=seed).learn(STEPS, recorder := _Recorder())
    errors, rewards = recorder.column("loss_world_model"), recorder.column("reward_mean").reshape(-1, STRETCH).mean(1)
    lowest = np.reshape(recorder.energy[:STEPS], (-1, STRETCH)).min(1)
    return {
        "errors": errors.reshape(PARTS, -1).mean(1).tolist(),
        "last_error": errors[-1000:].mean(),
        "no_change": recorder.column("loss_no_change")[-1000:].mean(),
        "drives": {key: [recorder.column(key).mean(), recorder.column(key).std()] for key in DRIVES},
        "starved": rewards[lowest == 0].tolist(),
        "fed": rewards[lowest >= 0.3].tolist(),
    }


def main() -> None:
    th.set_num_threads(1)
    for env_id in ("Kindle/RandomWalk-v0", "Kindle/GridWorld-v0"):
        results = [measure(env_id, seed) for seed in SEEDS]
        errors = np.median([result["errors"] for result in results], axis=0)
        steady = sum(all(a > b for a, b in pairwise(result["errors"])) for result in results)
        print(f"\n{env_id}\n  median error in each fifth:", *(f"{error:.2g}" for error in errors))
        print(f"  falls in every fifth on {steady} of {len(results)} seeds")
        print("  error of the last 1,000 steps:", *(f"{result['last_error']:.2g}" for result in results))
        print("  that of predicting no change:", *(f"{result['no_change']:.2g}" for result in results))
    for key in DRIVES:
        print(
            "  {}: mean {:.3g}, spread over steps {:.3g}".format(key, *np.mean([r["drives"][key] for r in results], 0))
        )
    starved, fed = (np.concatenate([result[kind] for result in results]) for kind in ("starved", "fed"))
    print(f"  mean reward of {len(starved)} starved stretches {starved.mean():.2g}, of {len(fed)} fed {fed.mean():.2g}")
    print(f"  a fed stretch is paid more than a starved one in {(fed[:, None] > starved).mean():.1%} of pairs")


if __name__ == "__main__":
    main()
