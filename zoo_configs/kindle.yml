# Kindle from its drives alone: the env's reward is logged, and never learned from.

# Kindle's own defaults.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 8

CartPole-v1: *default
Acrobot-v1: *default
MountainCar-v0: *default
Hopper-v5: *default
Kindle/GridWorld-v0: *default
Kindle/RandomWalk-v0: *default
Taxi-v4: *default

# The same, for longer.
Walker2d-v5: &long
  <<: *default
  n_timesteps: 1e6
Humanoid-v5: *long
LunarLander-v3: *long
BipedalWalker-v3: *long

MiniGrid-MultiRoom-N4-S5-v0: &minigrid
  <<: *default
  env_wrapper:
    - minigrid.wrappers.ImgObsWrapper
    - gymnasium.wrappers.FlattenObservation
  n_timesteps: 3e5
  n_envs: 16
MiniGrid-DoorKey-5x5-v0: *minigrid
MiniGrid-DoorKey-8x8-v0: *minigrid
MiniGrid-KeyCorridorS3R1-v0: *minigrid
MiniGrid-KeyCorridorS3R3-v0: *minigrid
MiniGrid-Empty-8x8-v0: *minigrid
MiniGrid-FourRooms-v0: *minigrid
MiniGrid-MultiRoom-N2-S4-v0: *minigrid
MiniGrid-Unlock-v0: *minigrid

# The zoo gives Atari games this entry, never the default one.
atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 1e7
  n_envs: 16
