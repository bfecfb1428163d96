"""One long life, and its report: losses, gradient norms, credit, drift, entropy, throughput and memory."""

import argparse
import shutil
from pathlib import Path

import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import SEEDS
from benchmarks.tour import SCHEDULE, examine
from sb3_kindle import DiagnosticsCallback, Kindle, report, tour
from sb3_kindle.experiments.tour import EVALUATION_SEED

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env", help='an env id, or "tour" for the six envs in turn, again and again')
parser.add_argument("--steps", type=float, default=1e7)
parser.add_argument("--stage-steps", type=int, default=50_000, help="of each env, in each round of the tour")
parser.add_argument("--extrinsic-weight", type=float, default=1.0)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

schedule = [(arguments.env, int(arguments.steps))]
if arguments.env == "tour":
    n_stages = round(arguments.steps / arguments.stage_steps)
    schedule = [(SCHEDULE[stage % len(SCHEDULE)][0], arguments.stage_steps) for stage in range(n_stages)]
folder = Path("runs", f"life-{arguments.env.replace('/', '-')}-{arguments.device}")
shutil.rmtree(folder, ignore_errors=True)  # the callback would add to an earlier life's file

th.set_num_threads(1)
settings = {"extrinsic_weight": arguments.extrinsic_weight, "device": arguments.device, "seed": SEEDS[0]}
model = Kindle("MlpPolicy", schedule[0][0], **settings)
callback = DiagnosticsCallback(folder / "diagnostics.jsonl")
tour(model, schedule, n_eval_episodes=1, callback=callback, scorer=lambda *_: None)
for env_id, task in zip(dict(schedule), model.tasks, strict=True):
    found = examine(model, make_vec_env(env_id, 10, EVALUATION_SEED), 50, task.name)
    print(f"{env_id} scores {found['score']:.4g} at the end.")
report.main([str(folder)])
