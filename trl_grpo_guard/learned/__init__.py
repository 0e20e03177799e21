"""What changed in the rollouts' text over a run, and which reward paid for it."""
