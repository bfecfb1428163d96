"""Steps a second of RayVecEnv and SubprocVecEnv on an env that sleeps, as a slow simulator would keep one waiting."""

import argparse
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_kindle.integrations.ray_env import RayVecEnv
from sb3_kindle.integrations.ray_local import local_cluster

WARMUP_STEPS = 5
REPEATS = 3


class Slow(gym.Wrapper):
    def __init__(self, delay: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.delay = delay

    def step(self, action: Any) -> Any:
        time.sleep(self.delay)
        return self.env.step(action)


def throughput(env: VecEnv, delay: float, seconds: float) -> float:
    """The median of some timings, in steps of single copies a second."""
    env.set_attr("delay", delay)
    env.reset()
    actions, rates = np.zeros(env.num_envs, np.int64), []
    for _ in range(WARMUP_STEPS):
        env.step(actions)
    for _ in range(REPEATS):
        start, n_steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            env.step(actions)
            n_steps += env.num_envs
        rates.append(n_steps / elapsed)
    return float(np.median(rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--delays", type=float, nargs="+", default=[50, 10, 1], help="milliseconds a step")
    parser.add_argument("--batch", type=int, default=4, help="copies on each worker in the batched column")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timing")
    arguments = parser.parse_args()

    print(
        f"| Step | Workers | Ideal | `SubprocVecEnv` | Ray, 1 copy a worker | Ray, {arguments.batch} copies a worker |"
    )
    print("|---|---|---|---|---|---|")
    rates: dict[tuple[float, int], list[float]] = {}
    with local_cluster():
        for n_workers in arguments.workers:
            env_fns = [partial(Slow, 0.0)] * n_workers
            for make in (
                partial(SubprocVecEnv, env_fns),
                partial(RayVecEnv, env_fns, n_workers),
                partial(RayVecEnv, env_fns * arguments.batch, n_workers),
            ):
                env = make()
                for delay in arguments.delays:
                    row = rates.setdefault((delay, n_workers), [1000 * n_workers / delay])
                    row.append(throughput(env, delay / 1000, arguments.seconds))
                env.close()
    for delay in arguments.delays:
        for n_workers in arguments.workers:
            print(f"| {delay:g} ms | {n_workers} | {' | '.join(f'{rate:,.0f}' for rate in rates[delay, n_workers])} |")


if __name__ == "__main__":
    main()
