"""A digest of a sweep's data. Unlike a pickle, it is equal in every process. It is stored, so it never changes."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

CHUNK_BYTES = 2**24


def compute_fingerprint(data: Any) -> str | None:
    """Return the digest of `data`. An object with a `fingerprint()` method is represented by its result."""
    if data is None:
        return None
    import numpy as np  # imported late, since the task's file may set environment variables that NumPy reads

    digest = hashlib.sha256()
    visited: dict[int, Any] = {}  # references each object, so that its id is not reused

    def add_object(obj: Any) -> None:
        pandas, torch = sys.modules.get("pandas"), sys.modules.get("torch")
        if isinstance(obj, str | bytes | int | float | complex | np.generic | range | PurePath | None):
            digest.update(ascii(obj).encode())
            return
        if id(obj) in visited and not isinstance(obj, tuple | frozenset):
            return
        visited[id(obj)] = obj
        digest.update(b"(")
        if torch and isinstance(obj, torch.Tensor):
            dense = obj.detach().cpu().to_dense()
            add_object((str(dense.dtype), tuple(dense.shape), dense.contiguous().view(-1).view(torch.uint8).numpy()))
        elif isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            add_object((str(obj.dtype), obj.shape))
            rows = np.atleast_1d(obj)
            chunk_rows = max(1, CHUNK_BYTES // max(1, rows[:1].nbytes))
            for start in range(0, len(rows), chunk_rows):
                digest.update(rows[start : start + chunk_rows].tobytes())
        elif pandas and isinstance(obj, pandas.DataFrame | pandas.Series):
            add_object((list(map(str, getattr(obj, "columns", []))), obj.to_numpy()))
        elif isinstance(obj, set | frozenset):
            add_object(sorted(map(ascii, obj)))
        elif isinstance(obj, Mapping):
            for item in obj.items():
                add_object(item)
        elif isinstance(obj, list | tuple | np.ndarray):
            for item in obj.flat if isinstance(obj, np.ndarray) else obj:
                add_object(item)
        elif hasattr(type(obj), "fingerprint"):
            add_object(obj.fingerprint())
        elif not isinstance(obj, type | type(sys)):
            # Skip private attributes, which are often caches, handles or ids.
            attributes = getattr(obj, "__dict__", {})
            add_object({name: value for name, value in attributes.items() if not name.startswith("_")})
        digest.update(b")")

    add_object(data)
    return digest.hexdigest()[:16]
