"""assign: each row's component, and what it contributed to a prediction. Start at run.py."""
