"""fit-gmm: EM, where it starts, and the moves between its runs. Start at run.py."""
