"""Compares the sampler's log-probs with the trainer's, token by token, and names the cause of a gap."""
