"""Readers for recipes and prompt files as people save them. They import neither torch nor TRL."""
