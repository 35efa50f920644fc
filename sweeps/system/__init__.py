"""GPUs, memory, processes, signals and files of the local machine."""
