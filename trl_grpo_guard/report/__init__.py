"""The console, the run's files, W&B and the HTML report."""
