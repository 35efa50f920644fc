"""The thread pools of torch and BLAS."""

import functools

import threadpoolctl
import torch

_get_pool_controller = functools.cache(threadpoolctl.ThreadpoolController)


def warm_up(*, imports_optimizers: bool) -> None:
    """Do the slow initialization that each trial would otherwise repeat. Call it before forking."""
    if imports_optimizers:
        torch.optim.SGD([torch.zeros(1)])  # creating the first optimizer triggers seconds of imports
    _get_pool_controller()


def set_thread_count(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    _get_pool_controller().limit(limits=thread_count, user_api="blas")
