# Worlds without a reward, in which one drive should matter. The window is the second half of a run.
folder: runs/drives
seeds: [300, 301, 302]
n_timesteps: 1.28e5
score: mean

envs:
  Garden: &tidy {id: Kindle/Garden-v0, env_wrapper: {benchmarks.envs.EpisodeMean: {key: tidy}}, window: 320}
  Plates: {<<: *tidy, id: Kindle/Plates-v0}
  Aerials: {<<: *tidy, id: Kindle/Aerials-v0}
  FickleRooms: &changed
    id: Kindle/FickleRooms-v0
    env_wrapper: {benchmarks.envs.EpisodeMean: {key: changed}}
    window: 1280
  Switchboard: {<<: *changed, id: Kindle/Switchboard-v0}
  Currents: {<<: *changed, id: Kindle/Currents-v0}
  Maze: {id: "benchmarks.envs:Benchmark/Maze-v0", n_timesteps: 1e5, score: seen, aggregate: benchmarks.envs.coverage, window: 8}

agents:
  Kindle: &kindle {algo: sb3_kindle.Kindle, n_envs: 8, compile: true}
  no order: {<<: *kindle, order_weight: 0, envs: [Garden, Plates, Aerials]}
  no surprise: {<<: *kindle, surprise_weight: 0, envs: [FickleRooms, Switchboard, Currents]}
  no novelty: {<<: *kindle, novelty_weight: 0, envs: Maze}
