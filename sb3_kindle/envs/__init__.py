"""Small envs that each test one part of the agent. Importing ``sb3_kindle`` registers them, and the open worlds."""

import gymnasium as gym

from sb3_kindle.envs.aerials import Aerials
from sb3_kindle.envs.currents import Currents
from sb3_kindle.envs.deep_sea import MAX_DEPTH, DeepSea
from sb3_kindle.envs.fickle_rooms import FickleRooms
from sb3_kindle.envs.garden import Garden
from sb3_kindle.envs.grid_world import GridWorld
from sb3_kindle.envs.key_to_door import MAX_LENGTH, KeyToDoor
from sb3_kindle.envs.plates import Plates
from sb3_kindle.envs.random_walk import RandomWalk
from sb3_kindle.envs.switchboard import Switchboard

gym.register("Kindle/GridWorld-v0", entry_point="sb3_kindle.envs:GridWorld", max_episode_steps=200)
gym.register("Kindle/RandomWalk-v0", entry_point="sb3_kindle.envs:RandomWalk", max_episode_steps=100)
gym.register("Kindle/KeyToDoor-v0", entry_point="sb3_kindle.envs:KeyToDoor", max_episode_steps=MAX_LENGTH)
gym.register("Kindle/DeepSea-v0", entry_point="sb3_kindle.envs:DeepSea", max_episode_steps=MAX_DEPTH + 1)
gym.register("Kindle/Garden-v0", entry_point="sb3_kindle.envs:Garden", max_episode_steps=200)
gym.register("Kindle/FickleRooms-v0", entry_point="sb3_kindle.envs:FickleRooms", max_episode_steps=50)
gym.register("Kindle/Plates-v0", entry_point="sb3_kindle.envs:Plates", max_episode_steps=200)
gym.register("Kindle/Currents-v0", entry_point="sb3_kindle.envs:Currents", max_episode_steps=50)
gym.register("Kindle/Aerials-v0", entry_point="sb3_kindle.envs:Aerials", max_episode_steps=200)
gym.register("Kindle/Switchboard-v0", entry_point="sb3_kindle.envs:Switchboard", max_episode_steps=50)

# These need packages of their own, which are imported only when one of them is made.
gym.register(
    "Kindle/Crafter-v0",
    entry_point="sb3_kindle.integrations.crafter_env:Crafter",
    max_episode_steps=10_000,
    nondeterministic=True,  # it picks the creature to remove from a set, whose order follows memory addresses
)
gym.register(
    "Kindle/SparseReacher-v0", entry_point="sb3_kindle.integrations.sparse_reacher:SparseReacher", max_episode_steps=50
)
for _kind in ("Symbolic", "Pixels"):
    gym.register(
        f"Kindle/CraftaxClassic{_kind}-v0",
        vector_entry_point="sb3_kindle.integrations.craftax_env:CraftaxClassic",
        kwargs={"pixels": _kind == "Pixels"},
    )

__all__ = [
    "Aerials",
    "Currents",
    "DeepSea",
    "FickleRooms",
    "Garden",
    "GridWorld",
    "KeyToDoor",
    "Plates",
    "RandomWalk",
    "Switchboard",
]
