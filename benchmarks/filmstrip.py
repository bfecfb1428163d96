"""Draws the README's picture: the achievements of one life in symbolic Craftax, the richest of a few."""

import argparse
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from craftax.craftax_classic.constants import BLOCK_PIXEL_SIZE_IMG, Achievement
from craftax.craftax_classic.renderer import make_craftax_pixel_renderer
from matplotlib.figure import Figure

from sb3_kindle import Kindle

LIVES, PANELS = 64, 6

type Moment = tuple[int, Achievement, Any]


def first_lives(model: Kindle) -> list[list[Moment]]:
    """For each env, the step and the game's state at each achievement of its first life."""
    env: Any = gym.make_vec("Kindle/CraftaxClassicSymbolic-v0", LIVES)
    observation, alive, lives = env.reset(seed=0)[0], np.ones(LIVES, bool), [[] for _ in range(LIVES)]
    while alive.any():
        before = np.array(env.states.achievements)
        observation, _, terminated, truncated, _ = env.step(model.predict(observation)[0])
        alive &= ~np.array(terminated | truncated)
        for life, kind in np.argwhere(alive[:, None] & np.array(env.states.achievements) & ~before).tolist():
            state = jax.tree.map(lambda rows, life=life: rows[life], env.states)
            lives[life].append((int(state.timestep), Achievement(kind), state))
    return lives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a zip of the study open_worlds")
    parser.add_argument("picture")
    arguments = parser.parse_args()
    life = max(first_lives(Kindle.load(arguments.model, device="cpu")), key=len)
    render = jax.jit(make_craftax_pixel_renderer(BLOCK_PIXEL_SIZE_IMG))
    figure = Figure((2 * PANELS, 2.4), layout="constrained")
    for axes, number in zip(figure.subplots(1, PANELS), np.linspace(0, len(life) - 1, PANELS).round(), strict=True):
        step, kind, state = life[int(number)]
        axes.imshow(np.asarray(render(state), np.uint8), interpolation="nearest")
        axes.set_title(f"Step {step}\n{kind.name.lower().replace('_', ' ')}", fontsize=10)
        axes.set_axis_off()
    figure.savefig(arguments.picture, dpi=80)
    print(len(life), "achievements:", ", ".join(kind.name.lower() for _, kind, _ in life))


if __name__ == "__main__":
    main()
