"""Times Kindle and its peers in turns, in one run, and prints the ratios."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.envs import Frames, Replayed
from benchmarks.peers import Bonus
from benchmarks.simulators import CRITIC_SETTINGS, Logging
from sb3_kindle import IntrinsicRewardWrapper, Kindle, VecIntrinsicReward

# Does some work, and returns how many steps or calls that was.
Work = Callable[[], int]
PPO_DEFAULTS = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}
SHORT = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
ATARI = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "policy": "CnnPolicy"}
RECURRENT = {"n_steps": 128, "batch_size": 128, "n_epochs": 10, "policy": "MlpLstmPolicy"}
WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
ROUND_STEPS = 16_384


@dataclass(frozen=True)
class Race:
    """``target`` is the least ratio of Kindle's rate to the peer's that is aimed for, if there is one."""

    name: str
    kindle: Callable[[], Work]
    peer_name: str
    peer: Callable[[], Work]
    target: float | None


def learning(algorithm: Any, env: Any, bonus: str | None = None, steps: int = ROUND_STEPS, **settings: Any) -> Work:
    if algorithm == "SBX":
        from sbx import PPO as algorithm
    model = algorithm(settings.pop("policy", "MlpPolicy"), make_vec_env(env, 8), seed=0, **{"device": "cpu"} | settings)
    callback = Bonus(bonus, 0.01) if bonus else Logging()

    def work() -> int:
        before = model.num_timesteps
        model.learn(steps, callback, reset_num_timesteps=False)
        return model.num_timesteps - before

    return work


def repeated(call: Callable[[], Any], times: int, units: int = 1) -> Work:
    def work() -> int:
        for _ in range(times):
            call()
        return times * units

    return work


def predicting(algorithm: Any) -> Work:
    model = algorithm("MlpPolicy", "CartPole-v1", device="cpu")
    return repeated(partial(model.predict, np.zeros(4, np.float32), deterministic=True), 5000)


def ppo_acting() -> Work:
    policy, observation = PPO("MlpPolicy", "CartPole-v1", device="cpu").policy, th.zeros(1, 4)
    return repeated(th.no_grad()(partial(policy, observation)), 5000)


def one_wrapped_env(compiled: bool) -> Work:
    env = IntrinsicRewardWrapper(Replayed(), homeostasis=Replayed.NEEDS, seed=0, monitor=False, compile=compiled)
    env.reset()
    return repeated(partial(env.step, 0), 8192)


class _FreeCopies(DummyVecEnv):
    """Copies of a recording at no cost for each, so that only a wrapper's own time is measured."""

    def __init__(self, n_envs: int, env: type[Replayed]) -> None:
        super().__init__([env] * n_envs)
        recording = self.envs[0].recording
        rows = (np.arange(len(recording))[:, None] + 97 * np.arange(n_envs)) % len(recording)
        self.observations = cycle(recording[rows])

    def step_wait(self) -> Any:
        return next(self.observations), self.buf_rews, self.buf_dones, [{} for _ in self.envs]


def _transitions(env: type[Replayed]) -> int:
    return 1024 if env is Frames else ROUND_STEPS


def wrapped_copies(n_envs: int, env: type[Replayed], compiled: bool) -> Work:
    copies = VecIntrinsicReward(
        _FreeCopies(n_envs, env), homeostasis=env.NEEDS, seed=0, monitor=False, compile=compiled
    )
    copies.reset()
    return repeated(partial(copies.step, np.zeros(n_envs, np.int64)), _transitions(env) // n_envs, n_envs)


def rnd_alone(n_envs: int, env: type[Replayed]) -> Work:
    from rllte.xplore.reward import RND

    copies, shape = _FreeCopies(n_envs, env), (128, n_envs)
    bonus, observations = RND(copies, device="cpu"), th.tensor(np.stack(list(islice(copies.observations, 128))))
    samples = dict.fromkeys(("actions", "rewards", "terminateds", "truncateds"), th.zeros(shape))
    samples |= dict.fromkeys(("observations", "next_observations"), observations.float())
    return repeated(partial(bonus.compute, samples), _transitions(env) // (128 * n_envs), 128 * n_envs)


def _list_critic_races(
    name: str, kindle: Callable[..., Work], peer_name: str, peer: Callable[[], Work], target: float
) -> list[Race]:
    """One race with the critic on and one with it off. ``target`` applies to the second, where the work is alike."""
    return [
        Race(f"{name}, {label}", partial(kindle, **settings), peer_name, peer, target if settings else None)
        for label, settings in CRITIC_SETTINGS.items()
    ]


def _against(name: str, peer_name: str, target: float, env: Any, compiled: bool, **settings: Any) -> list[Race]:
    peer = partial(learning, "SBX" if "SBX" in peer_name else PPO, env, "RND" if "RND" in peer_name else None)
    kindle = partial(learning, Kindle, env, compile=compiled)
    return _list_critic_races(name, partial(kindle, **settings), peer_name, partial(peer, **settings), target)


def _wrappers(form: str, compiled: bool, share: float) -> list[Race]:
    def against_rnd(name: str, target: float, n_envs: int, env: type[Replayed] = Replayed) -> Race:
        ours, theirs = partial(wrapped_copies, n_envs, env, compiled), partial(rnd_alone, n_envs, env)
        return Race(f"VecIntrinsicReward, {name}, {form}", ours, "RND alone", theirs, share * target)

    one = Race(f"IntrinsicRewardWrapper, {form}", partial(one_wrapped_env, compiled), "SB3 PPO acting", ppo_acting, 2)
    frames = [] if compiled else [against_rnd("8 envs of frames", 2, 8, Frames)]
    return [against_rnd("8 envs", 1, 8), against_rnd("64 envs", 2, 64), *frames, one]


def _with_memory(device: str, target: float) -> list[Race]:
    work = partial(learning, env="CartPole-v1", device=device, **RECURRENT)
    ours, theirs = partial(work, Kindle, steps=2 * ROUND_STEPS), partial(work, RecurrentPPO, steps=2048)
    return _list_critic_races("CartPole with memory, RecurrentPPO's defaults", ours, "RecurrentPPO", theirs, target)


RACES = {
    "cpu": [
        *_against("CartPole, PPO's defaults", "SBX PPO", 2, "CartPole-v1", True, **PPO_DEFAULTS),
        *_against("CartPole, 128 steps, batch 256, 4 epochs", "SBX PPO", 1.5, "CartPole-v1", True, **SHORT),
        *_against("Pendulum, PPO's defaults", "SBX PPO", 1.5, "Pendulum-v1", True, **PPO_DEFAULTS),
        *_against("HalfCheetah, 256-unit layers", "SBX PPO", 1, "HalfCheetah-v5", True, **PPO_DEFAULTS, **WIDE),
        *_against("Uncompiled, PPO's defaults", "SB3 PPO", 1.2, "CartPole-v1", False, **PPO_DEFAULTS),
        *_against("Uncompiled, 128 steps, batch 256, 4 epochs", "SB3 PPO + RND", 1.5, "CartPole-v1", False, **SHORT),
        *_with_memory("cpu", 3),
        *_wrappers("compiled", True, 1),
        *_wrappers("uncompiled", False, 0.5),
        Race("predict, one observation", partial(predicting, Kindle), "SB3 PPO", partial(predicting, PPO), 2),
    ],
    "gpu": [
        *_against("CartPole, PPO's defaults", "SB3 PPO", 15, "CartPole-v1", True, device="cuda", **PPO_DEFAULTS),
        *_against("CnnPolicy, 4×84×84 frames", "SB3 PPO", 3.5, Frames, True, device="cuda", steps=8192, **ATARI),
        *_with_memory("cuda", 10),
    ],
}


def run_race(race: Race, rounds: int) -> tuple[float, float]:
    """The median rates of Kindle and the peer, after one round each in which they compile."""
    works, rates = (race.kindle(), race.peer()), ([], [])
    for _ in range(1 + rounds):
        for work, measured in zip(works, rates, strict=True):
            start = time.perf_counter()
            measured.append(work() / (time.perf_counter() - start))
    return statistics.median(rates[0][1:]), statistics.median(rates[1][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=RACES)
    parser.add_argument("--rounds", type=int, default=3)
    # Not --only, whose value Inductor pastes unquoted into the code that it generates.
    parser.add_argument("--named", default="", help="run the races with this text in their name")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    if arguments.device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX has no setting that keeps it to one thread
    print("| Work | Kindle, per second | Peer | Peer, per second | Ratio | Target |\n|---|---|---|---|---|---|")
    for race in RACES[arguments.device]:
        if arguments.named in race.name:
            ours, theirs = run_race(race, arguments.rounds)
            target = "" if race.target is None else race.target
            cells = (race.name, f"{ours:,.0f}", race.peer_name, f"{theirs:,.0f}", f"{ours / theirs:.2f}", target)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
