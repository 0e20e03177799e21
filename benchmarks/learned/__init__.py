"""The figures of docs/learned.md."""
