"""Each turns what a trainer or a stored run holds into records, and carries out the engine's decisions."""
