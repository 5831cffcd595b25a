"""A deterministic simulation of the whole pure pipeline. `python -m fleethealth.simulator` runs it."""
