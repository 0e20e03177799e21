"""The audit before training: the checks on a sample, the audit of the rows, and the probes of the verifier."""
