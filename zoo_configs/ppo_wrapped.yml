# Stock PPO under the reward wrapper: the drives together with the task's reward.
#     sb3-kindle train --algo ppo --conf-file ppo_wrapped --env MountainCar-v0
# The entries are tested to run, and are starting points for tuning.
#
# extrinsic_weight is about (1 - gamma) / (the env's reward per step), or 1 where only a goal pays. At 0, the drives
# act alone. With passthrough, only the env that the callback sees pays the drives, so evaluation and enjoy report the
# env's own return. The wrapper takes its seed and gamma from the algorithm.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 8
  n_steps: 64
  batch_size: 128
  n_epochs: 8
  learning_rate: 0.001
  ent_coef: 0.005
  # The wrapper's rewards are small, and PPO's value learns best on a unit scale.
  normalize: {norm_obs: false, norm_reward: true}
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: &wrapper {extrinsic_weight: 0.01, passthrough: true}
  callback: sb3_kindle.IntrinsicRewardCallback

# Classic control
CartPole-v1:
  <<: *default
  n_timesteps: 100000

Acrobot-v1: &scaled
  <<: *default
  normalize: true

MountainCar-v0: *scaled

MountainCarContinuous-v0:
  <<: *scaled
  use_sde: true
  sde_sample_freq: 16

Pendulum-v1:
  <<: *scaled
  gamma: 0.9
  ent_coef: 0.0
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0.02}

# Taxi, without its masks
Taxi-v4:
  <<: *default
  n_timesteps: 500000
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
LunarLander-v3: &box2d
  <<: *scaled
  n_timesteps: 1000000
  n_steps: 256
  learning_rate: 0.0003
LunarLanderContinuous-v3: *box2d
BipedalWalker-v3: *box2d

# MiniGrid
MiniGrid-Empty-5x5-v0: &minigrid
  <<: *default
  n_timesteps: 500000
  n_steps: 128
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

# MuJoCo
InvertedPendulum-v5:
  <<: *default
  n_timesteps: 100000

Ant-v5: &mujoco
  <<: *default
  n_timesteps: 1000000
  n_steps: 256
  learning_rate: 0.0003
  ent_coef: 0.0
  normalize: true
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0.003}
HalfCheetah-v5: *mujoco
Hopper-v5: *mujoco
Humanoid-v5: *mujoco
Walker2d-v5: *mujoco

atari:
  <<: *default
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.00025
  clip_range: 0.1
  ent_coef: 0.01
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 1}
