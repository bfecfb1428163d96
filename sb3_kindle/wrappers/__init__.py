"""The reward circuit for any algorithm: one shell for each env API, round one shared core."""

from sb3_kindle.wrappers.callback import IntrinsicRewardCallback
from sb3_kindle.wrappers.gym_env import IntrinsicRewardWrapper
from sb3_kindle.wrappers.model_zip import restore_wrapper_state
from sb3_kindle.wrappers.vec_env import VecIntrinsicReward
from sb3_kindle.wrappers.vector_env import VectorIntrinsicReward

__all__ = [
    "IntrinsicRewardCallback",
    "IntrinsicRewardWrapper",
    "VecIntrinsicReward",
    "VectorIntrinsicReward",
    "restore_wrapper_state",
]
