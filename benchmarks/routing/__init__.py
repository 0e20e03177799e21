"""What routing learns from a budget of generated tokens. Run `python -m benchmarks.routing --help`."""
