"""Format 1 split and decoded data differently. A sweep of that format loads its data with this flag set."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_format_v1 = ContextVar("is_format_v1", default=False)


def is_format_v1() -> bool:
    """Return whether data is being loaded for a sweep of format 1."""
    return _is_format_v1.get()


@contextlib.contextmanager
def use_format(format_version: int) -> Iterator[None]:
    """Load data with the splits and pixel scaling of `format_version`."""
    token = _is_format_v1.set(format_version == 1)
    try:
        yield
    finally:
        _is_format_v1.reset(token)
