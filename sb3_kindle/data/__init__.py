"""Steps as named tensors: the rollout, the steps before it, and the experience of the whole life."""
