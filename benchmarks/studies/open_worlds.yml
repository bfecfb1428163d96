# Crafter's score, over all episodes of a run. With two heads, only the chosen head's episodes count.
# The pixel envs need a GPU: add --device cuda.
folder: runs/open_worlds
seeds: [300, 301, 302]
n_timesteps: 1e6
evaluations: 10
score: achievements
window: 1e6

envs:
  Craftax: &craftax
    id: Kindle/CraftaxClassicSymbolic-v0
    aggregate: sb3_kindle.integrations.crafter_rules.crafter_score
    n_envs: 64
  Craftax, 300k: {<<: *craftax, n_timesteps: 3e5}
  Craftax pixels: {<<: *craftax, id: Kindle/CraftaxClassicPixels-v0, policy: CnnPolicy}
  Crafter: {<<: *craftax, id: Kindle/Crafter-v0, policy: CnnPolicy, vec_env: subproc}

agents:
  Kindle: &kindle {algo: sb3_kindle.Kindle, compile: true}
  with the reward: &rewarded {<<: *kindle, extrinsic_weight: 1, envs: [Craftax, Craftax pixels, Crafter]}
  with the reward, exploration head: {<<: *rewarded, exploration_fraction: 1}
  values shuffled: {<<: *kindle, vec_env_wrapper: benchmarks.envs.ShuffledValues, envs: ["Craftax, 300k"]}
  needs alone: &incurious {<<: *kindle, surprise_weight: 0, novelty_weight: 0, order_weight: 0, envs: ["Craftax, 300k"]}
  constant reward: {<<: *incurious, homeostasis: [], extrinsic_weight: 1, vec_env_wrapper: benchmarks.envs.ConstantRewards}
