"""The Ray Tune executor, and the bridge process that isolates Ray from the driver."""
