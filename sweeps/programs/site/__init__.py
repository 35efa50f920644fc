"""A directory for a program's PYTHONPATH, so that every Python that it starts installs the hooks."""
