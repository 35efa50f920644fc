"""Unchanged programs, named by a W&B sweep file: a task like any other."""
