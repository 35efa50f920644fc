"""Support for the commands in cli.py: click options, output formats and exit statuses."""
