"""The parts of `diagnose()` that touch the trainer."""
