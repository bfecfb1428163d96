# The suite by which changes to learning are judged: python -m benchmarks.suite [FAMILY ...]
# An env's name starts with its family. With stop_at_target, the measure is the steps until the score reaches `target`,
# and the target for those steps is a third of n_timesteps. Otherwise it is the last score over `target`.
folder: runs/suite
seeds: [300, 301, 302]
evaluations: 10

envs:
  # Each target is the published score of Tianshou's PPO within 1M steps.
  robots/HalfCheetah: &robot {id: HalfCheetah-v5, n_timesteps: 2e5, window: 10, target: 5784}
  robots/Hopper: {<<: *robot, id: Hopper-v5, window: 20, target: 2609}
  robots/Walker2d: {<<: *robot, id: Walker2d-v5, window: 20, target: 3589}
  robots/Ant: {<<: *robot, id: Ant-v5, target: 3258}
  robots/Humanoid: {<<: *robot, id: Humanoid-v5, window: 20, target: 787}

  # Each target is the score of SB3's PPO at 1M steps.
  games/Breakout: &game
    id: benchmarks.envs:Benchmark/MinAtar-v0
    env_kwargs: {game: breakout, use_minimal_action_set: true}
    policy: CnnPolicy
    n_timesteps: 2.5e5
    window: 100
    target: 9.3
  games/Asterix: {<<: *game, env_kwargs: {game: asterix, use_minimal_action_set: true}, target: 10.5}
  games/SpaceInvaders: {<<: *game, env_kwargs: {game: space_invaders, use_minimal_action_set: true}, target: 56.9}

  sparse/MountainCar: &sparse
    {id: MountainCar-v0, n_timesteps: 4.5e4, score: terminated, window: 50, target: 0.9, stop_at_target: true}
  sparse/MountainCarContinuous: {<<: *sparse, id: MountainCarContinuous-v0, n_timesteps: 7.5e4, window: 20}
  sparse/DeepSea: {<<: *sparse, id: Kindle/DeepSea-v0, n_timesteps: 1.5e5, score: is_success, window: 100}
  sparse/MultiRoom-N6: &minigrid
    <<: *sparse
    id: minigrid:MiniGrid-MultiRoom-N6-v0
    env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    n_timesteps: 3e5
  sparse/KeyCorridorS4R3: {<<: *minigrid, id: "minigrid:MiniGrid-KeyCorridorS4R3-v0", n_timesteps: 4.8e5}

  memory/RepeatPrevious: &memory
    id: popgym:popgym-RepeatPreviousEasy-v0
    recurrent: true
    n_timesteps: 2.25e5
    window: 100
    target: 0.95
    stop_at_target: true
  memory/PositionOnlyCartPole: {<<: *memory, id: "popgym:popgym-PositionOnlyCartPoleEasy-v0", n_timesteps: 1.35e5}
  memory/KeyToDoor:
    {<<: *sparse, id: Kindle/KeyToDoor-v0, env_kwargs: {length: 60}, n_timesteps: 9e4, score: is_success, window: 100}

  # Here Kindle's last score is compared with that of PPO, which has twice the steps.
  control/Heating: {id: "benchmarks.heating:Benchmark/Heating-v0", n_timesteps: 2.5e4, window: 20}
  control/LunarLander: {id: LunarLander-v3, n_timesteps: 1e5, window: 20}
  control/Pendulum: {id: Pendulum-v1, n_timesteps: 5e4, window: 20}
  control/Swimmer: {id: Swimmer-v5, n_timesteps: 1e5, window: 10}

  no_reward/CartPole: &no_reward
    {id: CartPole-v1, extrinsic_weight: 0, n_timesteps: 2.1e4, score: length, window: 20, target: 195, stop_at_target: true}
  no_reward/GridWorld:
    <<: *no_reward
    id: Kindle/GridWorld-v0
    env_wrapper: {benchmarks.envs.EpisodeMean: {key: energy, band: [0.3, 0.9]}}
    n_timesteps: 9e4
    score: mean
    target: 0.9

  # No episode ends, a source of noise, and the settings of two entries in RL Zoo's ppo.yml.
  robustness/EndlessHeating:
    id: benchmarks.heating:Benchmark/EndlessHeating-v0
    n_timesteps: 6e4
    score: score
    episodes: 1
    target: -15
    stop_at_target: true
  robustness/NoisyTV: {<<: *sparse, env_wrapper: {benchmarks.envs.NoisyTV: {idle: 1}}, n_timesteps: 6e4}
  robustness/ZooAcrobot: &zoo
    {id: Acrobot-v1, conf_file: zoo/ppo, n_envs: 16, n_timesteps: 1.5e5, window: 50, target: -100, stop_at_target: true}
  robustness/ZooPendulum: {<<: *zoo, id: Pendulum-v1, n_envs: 4, n_timesteps: 1.2e5, window: 20, target: -250}

  # A quick subset. The robots' targets are a half of those above.
  screening/Ant: {<<: *robot, id: Ant-v5, n_timesteps: 1e5, target: 1629}
  screening/Walker2d: {<<: *robot, id: Walker2d-v5, n_timesteps: 1e5, window: 20, target: 1795}
  screening/Breakout: {<<: *game, n_timesteps: 1e5}
  screening/MountainCar: *sparse
  screening/MultiRoom-N4: {<<: *minigrid, id: "minigrid:MiniGrid-MultiRoom-N4-S5-v0", n_timesteps: 8e4}
  screening/PositionOnlyCartPole: {<<: *memory, id: "popgym:popgym-PositionOnlyCartPoleEasy-v0", n_timesteps: 1.35e5}
  screening/CartPole: *no_reward

agents:
  Kindle: {algo: sb3_kindle.Kindle}
  PPO: {algo: stable_baselines3.PPO, normalize: true, n_envs: 1}
