"""The audit before training: the checks on a sample, a table of the rows, and probes of the verifier."""
