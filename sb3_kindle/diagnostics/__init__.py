"""The agent's vital signs, and a log of them."""
