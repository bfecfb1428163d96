"""One life through six envs: what is learned, and what is still there at the end."""

import argparse

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from benchmarks import SEEDS
from sb3_kindle import Kindle, score, tour

SCHEDULE = [
    ("Kindle/GridWorld-v0", 60_000),
    ("CartPole-v1", 60_000),
    ("MountainCar-v0", 150_000),
    ("Taxi-v4", 250_000),
    ("Acrobot-v1", 100_000),
    ("Pendulum-v1", 150_000),
]
EPISODES = 100


def _fed_share(model: Kindle, env: VecEnv, name: str, deterministic: bool = True) -> float:
    observation, fed = env.reset(), []
    for _ in range(200):
        observation, _, _, infos = env.step(model.predict(observation, deterministic=deterministic, env=name)[0])
        fed += [0.3 <= info["energy"] <= 0.9 for info in infos]
    return float(np.mean(fed))


@th.no_grad()
def _error_share(model: Kindle, number: int) -> float:
    """The world model's error on an env's stored transitions, over that of predicting no change."""
    policy, adapter, buffer = model.policy, model.tasks[number].adapter, model.tasks[number].buffer
    latents, next_latents = (
        policy.encoder(adapter.observations.tokens(buffer.observations(buffer.all_rows(), kind)))
        for kind in ("observation", "next")
    )
    actions = buffer.column("action", buffer.all_rows())
    actions = th.nn.functional.pad(actions, (0, policy.action_options.head_dim - actions.shape[1]))
    predicted, _ = policy.world_model(latents, actions, adapter.observations.latent_step_rms)
    return float((predicted - next_latents).square().mean() / (latents - next_latents).square().mean())


def examine(model: Kindle, env: VecEnv, n_episodes: int, name: str) -> dict[str, float]:
    """An env's score, drift and world-model error. GridWorld has no return, and is scored by the share of fed steps."""
    number = model.tasks.named(name).number
    return {
        "score": _fed_share(model, env, name) if "GridWorld" in name else score(model, env, n_episodes, name),
        "drift": model.tasks[number].drift,
        "error_share": _error_share(model, number),
    }


def random_score(env_id: str) -> float:
    """That of an untrained agent's sampled actions: uniform within the masks, or wide Gaussian noise."""
    settings = {"learning_rate": 0, "n_epochs": 1, "replay_ratio": 0, "compile": False}
    model = Kindle("MlpPolicy", make_vec_env(env_id, 8), seed=0, **settings)
    if "GridWorld" in env_id:
        return _fed_share(model, make_vec_env(env_id, 8, 0), env_id, deterministic=False)
    return float(np.mean([episode["r"] for episode in model.learn(16_000).ep_info_buffer]))


def _short(score: float) -> str:
    return np.format_float_positional(score, 3, fractional=False, trim="-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--extrinsic-weight", type=float, default=1.0)
    parser.add_argument("--replay-ratio", type=float, help="0 is the control")
    settings = vars(parser.parse_args()) | {"compile": True, "device": "cpu"}
    th.set_num_threads(1)
    seeds = settings.pop("seeds")
    models = [Kindle("MlpPolicy", SCHEDULE[0][0], seed=seed, **settings) for seed in seeds]
    tables = [tour(model, SCHEDULE, n_eval_episodes=EPISODES, scorer=examine) for model in models]
    print("| Env | Random | In its turn | At the end | Least gain kept | Most drift | Most model error |")
    print("|---" * 7 + "|")
    for stage, (name, _) in enumerate(SCHEDULE):
        chance = random_score(name)
        then, end = (np.array([table[row][name]["score"] for table in tables]) for row in (stage, -1))
        drifts = [row[name]["drift"] for table in tables for row in table[stage + 1 :]]
        gained = then - chance > 0.05 * abs(chance)
        kept = (end - chance)[gained] / (then - chance)[gained]
        cells = [
            name,
            _short(chance),
            *(", ".join(map(_short, scores)) for scores in (then, end)),
            f"{kept.min():.0%}" if len(kept) else "",
            f"{max(drifts):.2f}" if drifts else "",
            f"{max(table[-1][name]['error_share'] for table in tables):.2f}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
