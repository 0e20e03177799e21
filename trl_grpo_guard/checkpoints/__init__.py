"""The guard's state in a checkpoint, and whether a checkpoint is whole."""
