"""Gives each trial of a program a private working directory. `isolation.py` is the entry point."""
