# The parts of Kindle, switched off in turn. Other ablations are further entries of learner_kwargs or circuit_kwargs.
folder: runs/ablations
seeds: [300, 301, 302]
n_timesteps: 1e5
evaluations: 50

envs:
  HalfCheetah: &rewarded {id: HalfCheetah-v5, extrinsic_weight: 1, window: 20}
  Breakout:
    <<: *rewarded
    id: benchmarks.envs:Benchmark/MinAtar-v0
    env_kwargs: {game: breakout, use_minimal_action_set: true}
    policy: CnnPolicy
    window: 100
  MountainCar: &sparse
    {<<: *rewarded, id: MountainCar-v0, score: terminated, window: 50, target: 0.9, stop_at_target: true}
  # The unit of the reward should not change the result.
  MountainCar, scaled reward: {<<: *sparse, env_wrapper: {benchmarks.envs.ScaledReward: {factor: 1000}}}
  MultiRoom-N4:
    <<: *sparse
    id: minigrid:MiniGrid-MultiRoom-N4-S5-v0
    env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
  DeepSea: &success {<<: *sparse, id: Kindle/DeepSea-v0, n_timesteps: 1.5e5, score: is_success, window: 100}
  KeyToDoor: {<<: *success, id: Kindle/KeyToDoor-v0, env_kwargs: {length: 60}}
  Sowing: {<<: *success, id: "benchmarks.envs:Benchmark/Sowing-v0"}
  # These two are without the env's reward.
  CartPole: {id: CartPole-v1, n_timesteps: 5e4, score: length, window: 20, target: 195, stop_at_target: true}
  GridWorld:
    id: Kindle/GridWorld-v0
    env_wrapper: {benchmarks.envs.EpisodeMean: {key: energy, band: [0.3, 0.9]}}
    score: mean
    window: 20
    target: 0.9
    stop_at_target: true

agents:
  Kindle: &kindle {algo: sb3_kindle.Kindle, n_envs: 8, compile: true}

  no world model: {<<: *kindle, world_model_coef: 0, envs: &dense [HalfCheetah, Breakout]}
  no next-latent loss: {<<: *kindle, learner_kwargs: {next_latent_coef: 0}, envs: *dense}
  one-step returns: {<<: *kindle, learner_kwargs: {trace_decay: 0}, envs: *dense}

  no critic: {<<: *kindle, q_coef: 0, envs: &mixed [HalfCheetah, Breakout, MountainCar, MultiRoom-N4]}
  task head plays: {<<: *kindle, exploration_fraction: 0, envs: *mixed}
  exploration head plays: {<<: *kindle, exploration_fraction: 1, envs: *mixed}

  no novelty: {<<: *kindle, novelty_weight: 0, envs: &sparse_envs [MountainCar, MultiRoom-N4, DeepSea]}
  no episodic term: {<<: *kindle, circuit_kwargs: {novelty_coefs: [0, 0.5, 1]}, envs: *sparse_envs}
  no count term: {<<: *kindle, circuit_kwargs: {novelty_coefs: [1, 0, 1]}, envs: *sparse_envs}
  no feature term: {<<: *kindle, circuit_kwargs: {novelty_coefs: [1, 0.5, 0]}, envs: *sparse_envs}

  no credit: {<<: *kindle, use_credit: false, gae_lambda: 1, envs: &delayed [KeyToDoor, Sowing]}
  no credit weights: {<<: *kindle, learner_kwargs: {max_credit_weight: 0}, envs: *delayed}

  no curiosity: &incurious
    {<<: *kindle, surprise_weight: 0, novelty_weight: 0, order_weight: 0, envs: &unrewarded [CartPole, GridWorld]}
  no homeostasis: {<<: *kindle, homeostasis: [], envs: CartPole}
  constant reward:
    {<<: *incurious, homeostasis: [], extrinsic_weight: 1, env_wrapper: benchmarks.envs.ConstantReward, envs: CartPole}
  # About the sum of the default weights, with nearly all of it on curiosity.
  bad weights: &bad
    <<: *kindle
    surprise_weight: 0.007
    novelty_weight: 0.007
    order_weight: 0.007
    homeostatic_weight: 0.0002
    envs: *unrewarded
  bad weights, learned: {<<: *bad, learn_reward_weights: true}
