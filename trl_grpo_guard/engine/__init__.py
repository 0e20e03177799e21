"""Runs the checks, keeps their findings and forms the verdict."""
