"""Kindle: a Stable-Baselines3 agent that learns from a cold start, from drives of its own."""

from sb3_kindle import drives, envs
from sb3_kindle.circuit import Drive, HomeostaticVariable, Reading, Steps
from sb3_kindle.collect.isaac import IsaacLabEnv
from sb3_kindle.diagnostics.callback import DiagnosticsCallback
from sb3_kindle.experiments.tour import score, tour
from sb3_kindle.kindle import Kindle
from sb3_kindle.report.board import ReportCallback
from sb3_kindle.video import watch
from sb3_kindle.wrappers import (
    IntrinsicRewardCallback,
    IntrinsicRewardWrapper,
    VecIntrinsicReward,
    VectorIntrinsicReward,
    restore_wrapper_state,
)

__version__ = "0.3.0"

__all__ = [
    "DiagnosticsCallback",
    "Drive",
    "HomeostaticVariable",
    "IntrinsicRewardCallback",
    "IntrinsicRewardWrapper",
    "IsaacLabEnv",
    "Kindle",
    "Reading",
    "ReportCallback",
    "Steps",
    "VecIntrinsicReward",
    "VectorIntrinsicReward",
    "drives",
    "envs",
    "restore_wrapper_state",
    "score",
    "tour",
    "watch",
]
