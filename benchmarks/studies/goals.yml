# The goal-conditioned entries of kindle_task.
folder: runs/goals
seeds: [300, 301, 302]
n_timesteps: 5e5
window: 100
target: 0.9
stop_at_target: true

envs:
  PointMaze: {id: "gymnasium_robotics:PointMaze_UMaze-v3", score: terminated}
  SparseReacher: {id: Kindle/SparseReacher-v0, score: is_success}

agents:
  kindle_task: {compile: true}
