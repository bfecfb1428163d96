"""Long runs: the evidence behind docs/results.md and docs/speed.md."""

#: The seeds for results. Tune on seeds below 200.
SEEDS = range(300, 303)
