"""A variant of Kindle that its keywords cannot express, for the reuse study."""

from typing import Any, Self

from sb3_kindle import Kindle

EXPLORING_STEPS = 500_000


class Explorer(Kindle):
    """Trains for ``EXPLORING_STEPS`` without the env's reward first. Those steps are not counted."""

    def learn(self, *arguments: Any, **keywords: Any) -> Self:
        if not self.extrinsic_weight:
            super().learn(EXPLORING_STEPS, log_interval=None)
            self.extrinsic_weight = 1
        return super().learn(*arguments, **keywords)
