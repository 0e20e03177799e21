"""The trainer subclass, and every use of TRL's private methods."""
