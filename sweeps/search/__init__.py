"""The search algorithm. It uses no Ray, torch or I/O, so tests and benchmarks can replay it."""
