"""The tuner's loop, and the executors that run its jobs: Ray Tune, local, inline and simulated."""
