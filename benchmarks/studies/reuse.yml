# The task after 500k steps without its reward, against an untrained agent. Print it with --against untrained.
folder: runs/reuse
seeds: [300, 301, 302]
evaluations: 50
window: 100

envs:
  KeyCorridorS3R3: &minigrid
    id: minigrid:MiniGrid-KeyCorridorS3R3-v0
    env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    n_envs: 16
    n_timesteps: 2.5e5
    score: terminated
  MultiRoom-N6: {<<: *minigrid, id: "minigrid:MiniGrid-MultiRoom-N6-v0", n_timesteps: 3e5}
  PointMaze: &maze  # with the settings of its entry in kindle_task
    id: gymnasium_robotics:PointMaze_UMaze-v3
    env_kwargs: {continuing_task: false}
    policy: MultiInputPolicy
    circuit_kwargs: {novelty_on: achieved_goal}
    n_envs: 8
    n_timesteps: 1.5e5
    score: terminated
  PointMaze, far goal:
    <<: *maze
    env_kwargs:
      continuing_task: false
      maze_map: [[1, 1, 1, 1, 1], [1, g, 0, 0, 1], [1, 1, 1, 0, 1], [1, r, 0, 0, 1], [1, 1, 1, 1, 1]]
  HalfCheetah-v5: {n_envs: 8, n_timesteps: 1.5e5, window: 20}
  Craftax: {id: Kindle/CraftaxClassicSymbolic-v0, n_envs: 64, n_timesteps: 5e5, window: 300}

agents:
  untrained: {algo: sb3_kindle.Kindle, extrinsic_weight: 1, compile: true}
  explorer: {algo: benchmarks.controls.Explorer, compile: true}
