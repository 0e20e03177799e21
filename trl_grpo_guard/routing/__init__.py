"""Group routes, the task ledger, replay, stages and the choice of the next prompts."""
