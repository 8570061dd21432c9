"""From arguments to items: which arrays, which axes, which labels. Start at opening.py."""
