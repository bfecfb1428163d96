# Atari, as RL Zoo wraps it. The scores are of whole games, unclipped.
folder: runs/atari
device: cuda
seeds: [300, 301, 302]
n_timesteps: 1e6
evaluations: 20
window: 20

envs:
  Pong: {id: "ale_py:PongNoFrameskip-v4", target: 18, stop_at_target: true, vec_env: subproc}
  Breakout: {id: "ale_py:BreakoutNoFrameskip-v4", vec_env: subproc}

agents:
  Kindle: {algo: kindle_task}
  no world model: {algo: kindle_task, world_model_coef: 0, envs: Pong}
  PPO: {algo: ppo, envs: Breakout}
