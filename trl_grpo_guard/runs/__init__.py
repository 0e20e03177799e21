"""Reads the logs that a run left behind."""
