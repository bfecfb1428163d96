"""How cost grows with the work, through each interface. Nothing is compiled but where a row says so."""

import argparse
import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.envs import Frames, Replayed
from benchmarks.simulators import seconds
from benchmarks.tensor_envs import TensorNoise, TorchCartPole
from sb3_kindle import IntrinsicRewardWrapper, Kindle, VecIntrinsicReward, VectorIntrinsicReward, accelerate, drives

type Rows = Iterator[tuple[str, str]]
ENV_COUNTS, SIZES = (1, 8, 128, 1024, 16_384), (4, 100, 1000, 10_000)
# By this step, a wrapper on a GPU has made its CUDA graphs.
PAST_CAPTURE = accelerate.CAPTURE_CALLS + 10


def learning(env: Any, device: str = "cpu", policy: str = "MlpPolicy", steps: int = 2048, **settings: Any) -> str:
    """At the default settings, so with the critic on, after a first rollout. On a GPU, with CUDA graphs."""
    model = Kindle(policy, env, compile=device != "cpu" and "auto", device=device, seed=0, **settings)
    for _ in range(1 if device == "cpu" else 3):
        model.learn(1, reset_num_timesteps=False)
    before = model.num_timesteps
    spent = seconds(partial(model.learn, steps, reset_num_timesteps=False))
    return f"{1e6 * spent / (model.num_timesteps - before):,.2f} µs a step"


def stepping(wrapped: Any, actions: Any, n_envs: int, warm_up: int = 0) -> str:
    wrapped.reset()
    for _ in range(warm_up):
        wrapped.step(actions)
    n_calls = max(2048 // n_envs, 16)
    spent = [seconds(lambda: [wrapped.step(actions) for _ in range(n_calls)]) for _ in range(2)]
    return f"{1e6 * spent[1] / n_calls / n_envs:,.2f} µs a step"


def _as_dict(env: gym.Env) -> gym.Env:
    space = gym.spaces.Dict(dict.fromkeys("abc", env.observation_space))
    return gym.wrappers.TransformObservation(env, lambda observation: dict.fromkeys("abc", observation), space)


def algorithm() -> Rows:
    for n_envs in ENV_COUNTS:
        yield f"Vector CartPole × {n_envs}", learning(gym.make_vec("CartPole-v1", n_envs))
    for size in SIZES:
        yield f"{size} values × 8", learning(make_vec_env(partial(Replayed, size), 8))
    dicts = make_vec_env(Replayed, 8, wrapper_class=_as_dict)
    yield "A Dict of 3 × 4 values × 8", learning(dicts, policy="MultiInputPolicy")
    yield "Taxi × 8, with masks", learning(make_vec_env("Taxi-v4", 8))
    yield "4×84×84 frames × 8", learning(make_vec_env(Frames, 8), policy="CnnPolicy", steps=1, n_steps=32)
    yield "4 values × 8, with memory", learning(make_vec_env(Replayed, 8), recurrent=True)
    for horizon in (16, 256):
        yield f"4 values × 8, `credit_horizon={horizon}`", learning(make_vec_env(Replayed, 8), credit_horizon=horizon)
    for drive in (drives.RND, drives.ICM, drives.E3B):
        cost = learning(make_vec_env(Replayed, 8), circuit_kwargs={"drives": [drive()]})
        yield f"4 values × 8, with {drive.__name__}", cost


def wrappers() -> Rows:
    for size in SIZES:
        yield f"`IntrinsicRewardWrapper`, {size} values", stepping(IntrinsicRewardWrapper(Replayed(size)), 0, 1)
    for n_envs in ENV_COUNTS:
        actions = np.zeros(n_envs, np.int64)
        vector = VectorIntrinsicReward(gym.make_vec("CartPole-v1", n_envs))
        yield f"`VectorIntrinsicReward`, CartPole × {n_envs}", stepping(vector, actions, n_envs)
        if n_envs <= 1024:
            copies = VecIntrinsicReward(make_vec_env(Replayed, n_envs))
            yield f"`VecIntrinsicReward`, 4 values × {n_envs}", stepping(copies, actions, n_envs)


def predicting() -> Rows:
    for size, batch in ((4, 1), (4, 128), (4, 16_384), (10_000, 1), (10_000, 128)):
        model, observations = Kindle("MlpPolicy", Replayed(size), device="cpu"), np.zeros((batch, size), np.float32)
        spent = min(seconds(partial(model.predict, observations)) for _ in range(20))
        yield f"`predict`, {size} values × {batch}", f"{1e6 * spent / batch:,.2f} µs each"


def saving() -> Rows:
    model = Kindle("CnnPolicy", make_vec_env(Frames, 8), device="cpu")
    vars(model)["train"] = lambda: None  # only the buffer matters here
    model.learn(model.tasks.current.buffer.most_bytes // (4 * 84 * 84))
    del model.train
    spent = seconds(partial(model.save, file := io.BytesIO()))
    size = file.seek(0, io.SEEK_END) / 2**20
    file.seek(0)
    loading = seconds(partial(Kindle.load, file, device="cpu"))
    yield f"`save` and `load` with a full buffer of frames, {size:.0f} MiB", f"{spent:.1f} s and {loading:.1f} s"


def starting() -> Rows:
    def run(*command: str) -> float:
        return seconds(partial(subprocess.run, command, check=True, capture_output=True))

    ours, theirs = (run(sys.executable, "-c", f"import {name}") for name in ("sb3_kindle", "stable_baselines3"))
    yield "`import sb3_kindle`", f"{ours:.1f} s, of which SB3 {theirs:.1f} s"
    with tempfile.TemporaryDirectory() as folder:
        train = (str(Path(sys.executable).with_name("sb3-kindle")), "train", "--algo", "kindle", "--env", "CartPole-v1")
        for steps in ("2000", "20000"):
            yield f"`sb3-kindle train`, {steps} steps of CartPole", f"{run(*train, '-n', steps, '-f', folder):.1f} s"
    model = Kindle("MlpPolicy", make_vec_env("CartPole-v1", 8), compile=True, device="cpu")
    yield "The first rollout with `compile=True`", f"{seconds(partial(model.learn, 1)):.0f} s"


def tensors() -> Rows:
    """Envs on a GPU. The first row also compiles the circuit, which is not timed."""

    accelerate.CAPTURE_CALLS = 1  # as in a long run

    def with_memory(cost: str) -> str:
        peak = th.cuda.max_memory_allocated() / 2**30
        th.cuda.reset_peak_memory_stats()
        return f"{cost}, {peak:.2f} GiB"

    for n_envs in ENV_COUNTS[2:]:
        yield f"CartPole × {n_envs}", with_memory(learning(TorchCartPole(n_envs, "cuda"), "cuda"))
        wrapped = VectorIntrinsicReward(TorchCartPole(n_envs, "cuda"))
        cost = stepping(wrapped, th.zeros(n_envs, dtype=th.int64, device="cuda"), n_envs, warm_up=PAST_CAPTURE)
        yield f"`VectorIntrinsicReward`, CartPole × {n_envs}", with_memory(cost)
    for shape in ((100,), (1000,), (10_000,), (64, 64, 3)):
        yield f"Noise of shape {shape} × 1024", with_memory(learning(TensorNoise(1024, shape, "cuda"), "cuda"))


def main() -> None:
    parts = {part.__name__: part for part in (algorithm, wrappers, predicting, saving, starting, tensors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all but the last")
    th.set_num_threads(1)
    print("| Work | Cost |\n|---|---|")
    for name in parser.parse_args().parts or list(parts)[:-1]:
        for work, cost in parts[name]():
            print(f"| {work} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
