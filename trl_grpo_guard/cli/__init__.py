"""The `grpo-guard` command."""
