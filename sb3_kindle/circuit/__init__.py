"""The frozen reward circuit: four drives, one implementation for the algorithm and every wrapper."""

from sb3_kindle.circuit.circuit import RewardCircuit, Rewards
from sb3_kindle.circuit.drive import Drive, Reading, Steps
from sb3_kindle.circuit.needs import HomeostaticVariable

__all__ = ["Drive", "HomeostaticVariable", "Reading", "RewardCircuit", "Rewards", "Steps"]
