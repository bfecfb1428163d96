# Kindle's drives against RND, ICM and E3B on one learner: first on Kindle's, and then on SB3's PPO.
folder: runs/bonuses
seeds: [300, 301, 302]
evaluations: 10

envs:
  MultiRoom-N6: &rooms
    id: minigrid:MiniGrid-MultiRoom-N6-v0
    env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    n_envs: 16
    n_timesteps: 5e5
    score: terminated
    window: 50
    target: 0.9
    stop_at_target: true
  MultiRoom-N4: {<<: *rooms, id: "minigrid:MiniGrid-MultiRoom-N4-S5-v0", n_timesteps: 8e4}
  Craftax:
    id: Kindle/CraftaxClassicSymbolic-v0
    n_envs: 64
    n_timesteps: 3e5
    score: achievements
    aggregate: sb3_kindle.integrations.crafter_rules.crafter_score
    window: 1e6

agents:
  # With MiniGrid's reward. Each bonus has the default weight of novelty.
  Kindle: {algo: sb3_kindle.Kindle, compile: true, extrinsic_weight: 1, envs: [MultiRoom-N4, MultiRoom-N6]}
  RND: &bonus
    algo: sb3_kindle.Kindle
    compile: true
    extrinsic_weight: 1
    surprise_weight: 0
    novelty_weight: 0
    homeostatic_weight: 0
    order_weight: 0
    circuit_kwargs: {drives: [{sb3_kindle.drives.RND: {weight: 0.01}}]}
    envs: [MultiRoom-N4, MultiRoom-N6]
  ICM: {<<: *bonus, circuit_kwargs: {drives: [{sb3_kindle.drives.ICM: {weight: 0.01}}]}}
  E3B: {<<: *bonus, circuit_kwargs: {drives: [{sb3_kindle.drives.E3B: {weight: 0.01}}]}}

  # Without a reward a bonus is all that is paid, so its weight does not matter.
  Kindle alone: {algo: sb3_kindle.Kindle, compile: true, envs: Craftax}
  RND alone: &alone {<<: *bonus, extrinsic_weight: 0, circuit_kwargs: {drives: [sb3_kindle.drives.RND]}, envs: Craftax}
  ICM alone: {<<: *alone, circuit_kwargs: {drives: [sb3_kindle.drives.ICM]}}
  E3B alone: {<<: *alone, circuit_kwargs: {drives: [sb3_kindle.drives.E3B]}}

  PPO with the wrapper: &ppo
    algo: stable_baselines3.PPO
    n_steps: 32
    batch_size: 256
    n_epochs: 4
    learning_rate: 5e-4
    gae_lambda: 0.8
    ent_coef: 0.01
    policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)
    wrapper: {extrinsic_weight: 0}
    envs: Craftax
  PPO with RLeXplore's RND: {<<: *ppo, wrapper: false, callback: {benchmarks.peers.Bonus: {name: RND, weight: 0.01, alone: true}}}
  PPO with RLeXplore's ICM: {<<: *ppo, wrapper: false, callback: {benchmarks.peers.Bonus: {name: ICM, weight: 0.01, alone: true}}}
  PPO with RLeXplore's E3B: {<<: *ppo, wrapper: false, callback: {benchmarks.peers.Bonus: {name: E3B, weight: 0.01, alone: true}}}
