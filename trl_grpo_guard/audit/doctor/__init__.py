"""What `doctor` adds to the checks: the audit of the rows, and the probes of the verifier."""
