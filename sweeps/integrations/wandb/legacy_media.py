"""Decodes the media in the logged rows of sweep directories up to format 2, which hold each file in base64."""

import base64
import secrets
from pathlib import Path
from typing import Any

import wandb

FILE_MEDIA = ("Image", "Audio", "Video", "Html")


def decode_legacy_media(value: Any, scratch_directory: Path) -> Any:
    """Replace each dictionary with the key `_medium` in `value` by W&B's own type."""
    match value:
        case {"_medium": "Table", "columns": columns, "data": data}:
            return wandb.Table(columns, decode_legacy_media(data, scratch_directory), allow_mixed_types=True)
        case {"_medium": "Histogram", "counts": counts, "edges": edges}:
            return wandb.Histogram(np_histogram=(counts, edges))
        case {"_medium": kind, "suffix": str(suffix), "content": content, "caption": caption} if kind in FILE_MEDIA:
            path = scratch_directory / f"{secrets.token_hex(8)}{Path(f'x{suffix}').suffix}"
            path.write_bytes(base64.b64decode(content))
            return getattr(wandb, kind)(str(path), **({"caption": caption} if caption else {}))
        case dict():
            return {name: decode_legacy_media(item, scratch_directory) for name, item in value.items()}
        case list():
            return [decode_legacy_media(item, scratch_directory) for item in value]
    return value
