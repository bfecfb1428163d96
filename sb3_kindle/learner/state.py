"""What the learner carries from one iteration to the next."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch as th

from sb3_kindle.data.credit_history import CreditHistory
from sb3_kindle.learner.drift import DriftMonitor
from sb3_kindle.learner.episodes import RunningEpisodes


class LearnerState:
    """The state that belongs to no one env, apart from the weights."""

    def __init__(self, seed: int) -> None:
        self.history = CreditHistory()
        self.drift = DriftMonitor()
        self.episodes = RunningEpisodes.create(0, th.device("cpu"))
        #: The latest value of each diagnostic that has been measured.
        self.metrics: dict[str, float] = {}
        #: The policy's memory of the running episodes, shape ``(n_envs, state_dim)``.
        self.memory: th.Tensor | None = None
        self.generator = th.Generator()
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Seed the one generator that exploration, minibatches and replay draw from."""
        self.generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))

    def get_generator(self, device: th.device) -> th.Generator:
        """For large draws, which a GPU makes much faster itself. It is seeded from the one generator."""
        if device.type == "cpu":
            return self.generator
        return th.Generator(device).manual_seed(int(th.randint(2**62, (), generator=self.generator)))

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.state_dict(),
            "drift": asdict(self.drift),
            "episodes": dict(vars(self.episodes)),
            "metrics": self.metrics,
            "memory": self.memory,
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.load_state_dict(state["history"])
        self.drift = DriftMonitor(**state["drift"])
        self.episodes = RunningEpisodes(**state["episodes"])
        self.metrics = state["metrics"]
        self.memory = state["memory"]
        self.generator.set_state(state["generator"].cpu())
