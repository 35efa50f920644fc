"""The rank of this process in a distributed program. Only what rank 0 logs is recorded."""

import os
import sys


def get_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK") or 0)
