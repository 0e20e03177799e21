"""Stored runs. `reading` hands each file to a reader (`from_*`), whose `entries` become a `log` with a row for each
step. `judging` forms the verdict, and `run` is what the user gets.
"""
