"""The built-in training loop for classifiers, with its data pipeline."""
