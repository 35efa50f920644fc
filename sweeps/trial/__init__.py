"""The code that runs in a trial process: the epoch loop, checkpoints and the checks that make resuming exact."""
