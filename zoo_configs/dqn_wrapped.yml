# Stock DQN under the reward wrapper: the drives together with the task's reward.
#     sb3-kindle train --algo dqn --conf-file dqn_wrapped --env Acrobot-v1
# The entries are tested to run, and are starting points for tuning.
#
# extrinsic_weight is about (1 - gamma) / (the env's reward per step), or 1 where only a goal pays. At 0, the drives
# act alone. With passthrough, only the env that the callback sees pays the drives, so evaluation and enjoy report the
# env's own return. The wrapper takes its seed and gamma from the algorithm.
# DQN needs discrete actions, so there is no entry for MuJoCo.

default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 4
  # Stored novelty and surprise go stale, so the buffer is small.
  buffer_size: 30000
  learning_starts: 1000
  learning_rate: 0.001
  batch_size: 128
  train_freq: 8
  gradient_steps: 8
  target_update_interval: 500
  exploration_fraction: 0.2
  policy_kwargs: {net_arch: [128, 128]}
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: &wrapper {extrinsic_weight: 0.01, passthrough: true}
  callback: sb3_kindle.IntrinsicRewardCallback

# Classic control
CartPole-v1: *default

Acrobot-v1: *default

MountainCar-v0:
  <<: *default
  n_timesteps: 200000
  normalize: {norm_obs: true, norm_reward: false}

# Taxi, without its masks
Taxi-v4:
  <<: *default
  n_timesteps: 200000
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0.05}

# Built-in envs
Kindle/GridWorld-v0: &drives_only
  <<: *default
  n_timesteps: 50000
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0}
Kindle/RandomWalk-v0: *drives_only

Kindle/KeyToDoor-v0:
  <<: *default
  n_timesteps: 200000

# Box2D
LunarLander-v3:
  <<: *default
  n_timesteps: 300000

# MiniGrid
MiniGrid-Empty-5x5-v0: &minigrid
  <<: *default
  n_timesteps: 500000
  learning_rate: 0.0003
  env_wrapper: minigrid.wrappers.FlatObsWrapper
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 1}
MiniGrid-Empty-Random-5x5-v0: *minigrid
MiniGrid-DoorKey-5x5-v0: *minigrid
MiniGrid-DoorKey-8x8-v0: *minigrid
MiniGrid-FourRooms-v0: *minigrid
MiniGrid-KeyCorridorS3R1-v0: *minigrid
MiniGrid-MultiRoom-N4-S5-v0: *minigrid

atari:
  <<: *default
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  buffer_size: 100000
  learning_starts: 50000
  learning_rate: 0.0001
  batch_size: 32
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 1000
  exploration_fraction: 0.1
  policy_kwargs: {}
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 1}
