"""Path, signal, stability, entropy and reward hacking."""
