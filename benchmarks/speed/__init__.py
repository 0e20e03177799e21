"""What the guard costs, beside stock TRL in the same run: `python -m benchmarks.speed [ROW ...]`."""
