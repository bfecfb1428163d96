"""Kindle learns to balance CartPole's pole without ever seeing the env's reward."""

import argparse
from pathlib import Path

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_kindle import DiagnosticsCallback, Kindle

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--seed", type=int, default=None)
parser.add_argument("--folder", type=Path, default=Path("runs/cartpole"), help="each run gets a numbered one in it")
arguments = parser.parse_args()
taken = [int(old.name) for old in arguments.folder.glob("*") if old.name.isdecimal()]
folder = arguments.folder / str(max(taken, default=0) + 1)

th.set_num_threads(1)
model = Kindle("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=arguments.seed)
model.learn(arguments.steps, DiagnosticsCallback(folder / "diagnostics.jsonl"), progress_bar=True)
model.save(folder / "model.zip")

_, lengths = evaluate_policy(model, make_vec_env("CartPole-v1", 10), 20, return_episode_rewards=True)
print(f"For a report of the run: sb3-kindle report {folder}")
print(f"Mean episode length: {sum(lengths) / len(lengths):.0f} of 500. A random policy lasts about 22 steps.")
print(f"The model is saved in {folder / 'model.zip'}")
