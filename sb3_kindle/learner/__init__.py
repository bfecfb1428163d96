"""The update: rewards, credit, advantages, losses and retention. Start with ``learner.py``."""
