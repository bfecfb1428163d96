# A W&B sweep over the drive weights and the learning rate. Any key of a zoo entry can be a parameter.
program: sb3_kindle.integrations.wandb_sweep
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - ${args_json}
  # From here on, flags of sb3-kindle train. In place of --hyperparams, add a parameter with a fixed value.
  - --env=CartPole-v1
  - --n-timesteps=50000
  - --uuid
method: bayes
metric: {name: rollout/ep_rew_mean, goal: maximize}
parameters:
  surprise_weight: {distribution: log_uniform_values, min: 0.00003, max: 0.03}
  novelty_weight: {distribution: log_uniform_values, min: 0.0003, max: 0.3}
  homeostatic_weight: {distribution: log_uniform_values, min: 0.0003, max: 0.3}
  order_weight: {distribution: log_uniform_values, min: 0.00001, max: 0.01}
  learning_rate: {distribution: log_uniform_values, min: 0.0001, max: 0.005}
