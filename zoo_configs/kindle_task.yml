# Kindle from its drives and the task's reward.

# Kindle's own defaults.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 8
  extrinsic_weight: 1

CartPole-v1: &short
  <<: *default
  n_timesteps: 5e4
Pendulum-v1: *short
Acrobot-v1: *default
MountainCar-v0: *default
MountainCarContinuous-v0: *default
Kindle/KeyToDoor-v0: *default

# The reward for landing comes hundreds of steps after the start.
LunarLander-v3:
  <<: *default
  n_timesteps: 5e5
  gamma: 0.993

Hopper-v5: &walking
  <<: *default
  n_timesteps: 1e6
Walker2d-v5: *walking
HalfCheetah-v5: *walking
Ant-v5: *walking
Humanoid-v5: *walking
BipedalWalker-v3: *walking

Taxi-v4:
  <<: *default
  n_timesteps: 3e5

# One entry for all of MiniGrid, with Kindle's own defaults; for another id, add a line.
MiniGrid-MultiRoom-N4-S5-v0: &minigrid
  <<: *default
  env_wrapper:
    - minigrid.wrappers.ImgObsWrapper
    - gymnasium.wrappers.FlattenObservation
  n_timesteps: 5e5
  n_envs: 16
MiniGrid-DoorKey-5x5-v0: *minigrid
MiniGrid-DoorKey-8x8-v0: *minigrid
MiniGrid-KeyCorridorS3R1-v0: *minigrid
MiniGrid-KeyCorridorS3R3-v0: *minigrid
MiniGrid-Empty-8x8-v0: *minigrid
MiniGrid-FourRooms-v0: *minigrid
MiniGrid-MultiRoom-N2-S4-v0: *minigrid
MiniGrid-Unlock-v0: *minigrid

# Goal-conditioned, with a sparse reward. Novelty counts the places reached, not speeds or the goal.
Kindle/SparseReacher-v0: &goal
  <<: *default
  policy: MultiInputPolicy
  n_timesteps: 5e5
  circuit_kwargs: {novelty_on: achieved_goal}
# It needs the package gymnasium-robotics, and --gym-packages gymnasium_robotics. An episode ends at the goal.
PointMaze_UMaze-v3:
  <<: *goal
  env_kwargs: {continuing_task: false}

# The zoo gives Atari games this entry, never the default one.
atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 1e7
  n_envs: 16
  extrinsic_weight: 1
