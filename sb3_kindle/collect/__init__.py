"""Stepping envs: the rollout loop, and what it takes to read any kind of env."""
