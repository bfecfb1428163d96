# Stock SAC under the reward wrapper: the drives together with the task's reward.
#     sb3-kindle train --algo sac --conf-file sac_wrapped --env Pendulum-v1
# The entries are tested to run, and are starting points for tuning.
#
# extrinsic_weight is about (1 - gamma) / (the env's reward per step), or 1 where only a goal pays. At 0, the drives
# act alone. With passthrough, only the env that the callback sees pays the drives, so evaluation and enjoy report the
# env's own return. The wrapper takes its seed and gamma from the algorithm.
# SAC needs continuous actions, so there is no entry for Taxi, the built-in envs, MiniGrid or Atari.

default: &default
  policy: MlpPolicy
  n_timesteps: 300000
  n_envs: 4
  # Stored novelty and surprise go stale, so the buffer is small.
  buffer_size: 100000
  learning_starts: 1000
  gradient_steps: -1
  # The temperature starts on the scale of the wrapper's rewards.
  ent_coef: auto_0.01
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: &wrapper {extrinsic_weight: 0.01, passthrough: true}
  callback: sb3_kindle.IntrinsicRewardCallback

# Classic control
Pendulum-v1:
  <<: *default
  n_timesteps: 20000
  learning_rate: 0.001
  gradient_steps: 2
  policy_kwargs: {net_arch: [64, 64]}
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0.005}

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 50000
  use_sde: true
  train_freq: 16
  gradient_steps: 16
  policy_kwargs: {net_arch: [64, 64]}

# Box2D
LunarLanderContinuous-v3: *default
BipedalWalker-v3: *default

# MuJoCo
InvertedPendulum-v5:
  <<: *default
  n_timesteps: 100000

Ant-v5: &mujoco
  <<: *default
  n_timesteps: 1000000
  buffer_size: 300000
  learning_starts: 10000
  vec_env_wrapper:
    - sb3_kindle.VecIntrinsicReward: {<<: *wrapper, extrinsic_weight: 0.003}
HalfCheetah-v5: *mujoco
Hopper-v5: *mujoco
Humanoid-v5: *mujoco
Walker2d-v5: *mujoco
