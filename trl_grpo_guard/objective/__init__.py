"""Ratio levels, KL control, sampler correction and step rewards."""
