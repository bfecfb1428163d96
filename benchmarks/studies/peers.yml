# Other algorithms on the kinds of tasks that suite.yml has.
folder: runs/peers
seeds: [300, 301, 302]

envs:
  Breakout: &game
    id: benchmarks.envs:Benchmark/MinAtar-v0
    env_kwargs: {game: breakout, use_minimal_action_set: true}
    n_timesteps: 1e6
    window: 100
  Asterix: {<<: *game, env_kwargs: {game: asterix, use_minimal_action_set: true}}
  SpaceInvaders: {<<: *game, env_kwargs: {game: space_invaders, use_minimal_action_set: true}}

  MountainCar: &sparse
    {id: MountainCar-v0, n_envs: 16, n_timesteps: 1e5, score: terminated, window: 50, target: 0.9, stop_at_target: true}
  MultiRoom-N4:
    <<: *sparse
    id: minigrid:MiniGrid-MultiRoom-N4-S5-v0
    env_wrapper: &flat [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    n_timesteps: 3e5
  KeyToDoor:
    {<<: *sparse, id: Kindle/KeyToDoor-v0, env_kwargs: {length: 60}, n_envs: 8, n_timesteps: 4.8e5, score: is_success, window: 100}

  RepeatPrevious: &memory
    {id: "popgym:popgym-RepeatPreviousEasy-v0", n_timesteps: 1.5e5, window: 100, target: 0.95, stop_at_target: true}
  PositionOnlyCartPole: {<<: *memory, id: "popgym:popgym-PositionOnlyCartPoleEasy-v0"}

agents:
  # RL Zoo's batches for Atari, and the network of the MinAtar paper. The suite's targets for games are its scores.
  PPO for MinAtar:
    algo: stable_baselines3.PPO
    policy: benchmarks.peers.MinAtarPolicy
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    learning_rate: 1e-3
    ent_coef: 0.01
    envs: [Breakout, Asterix, SpaceInvaders]

  PPO of the zoo: &zoo {algo: ppo, envs: MountainCar}
  PPO with RND: {<<: *zoo, callback: {benchmarks.peers.Bonus: {name: RND, weight: 0.01}}}

  PPO with the wrapper: &ppo
    algo: stable_baselines3.PPO
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    learning_rate: 1e-3
    ent_coef: 0.01
    wrapper: true
    envs: MultiRoom-N4
  PPO with E3B:
    {<<: *ppo, wrapper: false, callback: {benchmarks.peers.Bonus: {name: E3B, weight: 0.003, wrappers: *flat}}}
  PPO with Monte Carlo returns: {<<: *ppo, wrapper: false, gae_lambda: 1, envs: KeyToDoor}

  RecurrentPPO:
    algo: sb3_contrib.RecurrentPPO
    policy: MlpLstmPolicy
    n_envs: 8
    n_steps: 128
    batch_size: 256
    learning_rate: 1e-3
    policy_kwargs: dict(lstm_hidden_size=64, ortho_init=False, activation_fn=nn.ReLU, net_arch=[64])
    envs: [RepeatPrevious, PositionOnlyCartPole]
