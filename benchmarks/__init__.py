"""Measurements behind the figures in the docs. Run them from the repository root, one at a time."""
