"""`GuardedGRPOTrainer`, and every use of a private name of TRL's."""
