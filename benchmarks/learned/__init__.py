"""How well the table of patterns finds what a run has learned."""
