"""Writes a trial's model as files that work without the sweep, and loads them."""
