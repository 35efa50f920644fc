"""The API for task authors, and the code that loads a task into a process."""
