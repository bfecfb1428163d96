"""Times Kindle in envs that live on a GPU, or that step many games at once, and prints what it learned meanwhile."""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import SEEDS
from benchmarks.tensor_envs import Timed, TorchCartPole
from sb3_kindle import Kindle
from sb3_kindle.integrations.crafter_rules import crafter_score

DEVICE = "cuda" if th.cuda.is_available() else "cpu"
# Playground's settings for rsl_rl, under each library's names.
WIDTHS, N_STEPS, N_EPOCHS, N_MINIBATCHES = [512, 256, 128], 24, 5, 4
ZOO_ATARI = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
# Batch settings equal to a peer's do not mean equal work: by default, Kindle also trains a critic on replayed steps.
CRITIC_SETTINGS: dict[str, dict[str, float]] = {"critic on": {}, "critic off": {"q_coef": 0, "replay_ratio": 0}}


class Logging(BaseCallback):
    """Logs a number at each step and each rollout, as a user's callback might."""

    def _on_step(self) -> bool:
        self.logger.record("time/steps", self.num_timesteps)
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("rollout/episodes", len(self.model.ep_info_buffer))


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _mean(model: Any, key: str) -> float:
    return float(np.mean([episode[key] for episode in model.ep_info_buffer]))


def cartpole(n_envs: int = 32_768, steps: int = 100_000_000) -> None:
    """Whole runs with the critic on and no env reward, from the constructor on."""

    def run(seed: int, n_steps: int) -> Kindle:
        return Kindle("MlpPolicy", TorchCartPole(n_envs, DEVICE), n_epochs=1, compile=True, seed=seed).learn(
            n_steps, Logging()
        )

    print(f"CartPole, first use: {seconds(partial(run, 0, 4 * 32 * n_envs)):.0f} s", flush=True)
    for seed in SEEDS[:2]:
        start, model = time.perf_counter(), run(seed, steps)
        rate = model.num_timesteps / (time.perf_counter() - start)
        print(f"CartPole, seed {seed}: {rate:,.0f} steps/s; episodes last {_mean(model, 'l'):.0f} steps", flush=True)


class Achievements(Logging):
    def _on_training_start(self) -> None:
        self.episodes: list[dict[str, Any]] = []

    def _on_step(self) -> bool:
        self.episodes += [self.locals["infos"][n]["achievements"] for n in self.locals["dones"].nonzero()[0]]
        return super()._on_step()


def craftax(n_envs: int = 128, steps: int = 1_000_000) -> None:
    """One whole run with the critic on and no env reward, and with all compiling."""
    start = time.perf_counter()
    env = gym.make_vec("Kindle/CraftaxClassicSymbolic-v0", n_envs)
    Kindle("MlpPolicy", env, seed=SEEDS[0], device=DEVICE).learn(steps, seen := Achievements())
    print(
        f"Craftax: {time.perf_counter() - start:.0f} s, for a score of {crafter_score(seen.episodes):.1f}%", flush=True
    )


def atari_models() -> dict[str, Any]:
    import ale_py

    gym.register_envs(ale_py)
    games = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 8, seed=0), 4)
    models: dict[str, Any] = {}
    for label, settings in CRITIC_SETTINGS.items():
        vector = ale_py.AtariVectorEnv("breakout", 8, episodic_life=True)
        model = Kindle("CnnPolicy", vector, extrinsic_weight=1, device=DEVICE, seed=0, **ZOO_ATARI, **settings)
        models[f"Kindle, {label}"] = model
    peer = PPO("CnnPolicy", games, learning_rate=2.5e-4, clip_range=0.1, device=DEVICE, seed=0, **ZOO_ATARI)
    return models | {"SB3 PPO": peer}


def atari(steps: int = 4096, rounds: int = 2) -> None:
    """Breakout with the zoo's settings and 8 envs, in turns. Round 0 includes the cost of first use."""
    models = atari_models()
    for number in range(1 + rounds):
        for name, model in models.items():
            n_steps = steps * (4 if isinstance(model, Kindle) else 1)
            spent = seconds(partial(model.learn, n_steps, Logging(), reset_num_timesteps=False))
            print(f"Atari, round {number}: {name} {n_steps / spent:,.0f} steps/s", flush=True)


def cheetahs(n_envs: int) -> Any:
    from mujoco_playground import registry

    from sb3_kindle.integrations.brax_env import BraxEnv

    env = BraxEnv(registry.load("CheetahRun", config_overrides={"impl": "jax"}), n_envs)
    env.reset(seed=0)
    env.step(env.action_space.sample())  # compiles the simulator, which is neither side's work
    return env


def kindle_in(env: Timed, seed: int, **settings: Any) -> Callable[[int], Any]:
    """A function that learns for some rollouts."""
    rollout = N_STEPS * env.num_envs
    settings |= {"n_steps": N_STEPS, "n_epochs": N_EPOCHS, "batch_size": rollout // N_MINIBATCHES, "device": DEVICE}
    model = Kindle("MlpPolicy", env, extrinsic_weight=1, policy_kwargs={"net_arch": WIDTHS}, seed=seed, **settings)
    return lambda rollouts: model.learn(rollouts * rollout, Logging(), reset_num_timesteps=False)


def rsl_rl_in(env: Timed, seed: int) -> Callable[[int], Any]:
    from rsl_rl.runners import OnPolicyRunner

    from benchmarks.rsl_rl_env import RslRlEnv

    th.manual_seed(seed)
    network = {"class_name": "MLPModel", "hidden_dims": WIDTHS, "obs_normalization": True}
    batches = {"num_learning_epochs": N_EPOCHS, "num_mini_batches": N_MINIBATCHES}
    settings = {
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.001, **batches},
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": N_STEPS,
        "save_interval": 10**9,
    }
    with redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(RslRlEnv(env, seed, DEVICE), settings, tempfile.mkdtemp(), DEVICE)

    def learn(rollouts: int) -> None:
        with redirect_stdout(io.StringIO()):
            runner.learn(rollouts)

    return learn


def cheetah(n_envs: int = 4096, rollouts: int = 42, rounds: int = 5) -> None:
    """All sides in turns, each in a simulator of its own. A round is about one episode long."""
    th.set_float32_matmul_precision("high")  # as Isaac Lab's script for rsl_rl does
    simulator = cheetahs(n_envs)
    makers: dict[str, Callable[..., Any]] = {
        f"Kindle, {label}": partial(kindle_in, compile=True, **settings) for label, settings in CRITIC_SETTINGS.items()
    }
    makers["rsl_rl"] = rsl_rl_in
    first = {name: seconds(partial(make(Timed(simulator, DEVICE), 0), 2)) for name, make in makers.items()}
    print("Cheetah, first use:", "; ".join(f"{name} {spent:.0f} s" for name, spent in first.items()), flush=True)
    envs = {name: Timed(simulator, DEVICE) for name in makers}
    sides = {name: make(envs[name], SEEDS[0]) for name, make in makers.items()}
    for number in range(rounds):
        for name, learn in sides.items():
            env = envs[name]
            env.seconds = 0.0
            spent = seconds(partial(learn, rollouts))
            rate = rollouts * N_STEPS * n_envs / (spent - env.seconds)
            print(
                f"Cheetah, round {number}: {name} {spent:.1f} s, {rate:,.0f} steps/s without the simulator; "
                f"return {env.mean_return:.0f}",
                flush=True,
            )


def main() -> None:
    works = {work.__name__: work for work in (cartpole, cheetah, craftax, atari)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    th.set_num_threads(1)
    works[parser.parse_args().work]()


if __name__ == "__main__":
    main()
