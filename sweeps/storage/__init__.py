"""The sweep directory: its journal of events, the state derived from them, and the trials' checkpoints."""
