"""Publishes a sweep's journal to W&B from a separate process. No other package imports the W&B client."""
