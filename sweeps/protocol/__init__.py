"""The messages between the driver, its workers and their trial processes, and the channel that carries them."""
