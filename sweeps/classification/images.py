"""Listing and decoding of image files, for both training and prediction."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sweeps.classification.high_bit_depth import read_raw_levels

# Pillow cannot read HEIC. It is listed so that such files are reported instead of silently skipped.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif"}
)
SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, Image.DecompressionBombError)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_NAMES


def iter_image_paths(directory: Path) -> Iterator[str]:
    """Yield every image below `directory` in sorted order. Symlinks are followed, and each directory is read once."""

    def raise_error(error: OSError) -> None:
        raise error

    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True, onerror=raise_error):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        for name in sorted(names):
            if not is_hidden(name) and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES:
                yield f"{parent}{os.sep}{name}"


def read_image(
    path: str | Path, shape: tuple[int, ...], pixel_range: Sequence[float] | None = None
) -> NDArray[np.uint8]:
    """Decode an image to (H, W, C): rotated by its EXIF tag, composited on white, and resized without cropping.

    Args:
        shape: The target (C, H, W).
        pixel_range: The black and white levels of a file with more than 8 bits. By default the format's full range.
    """
    channels, height, width = shape
    levels = read_raw_levels(path) if pixel_range else None
    if pixel_range and levels is not None:
        scaled = np.nan_to_num((levels - pixel_range[0]) / (pixel_range[1] - pixel_range[0]))
        if levels.shape[2:] == (4,):
            scaled[..., 3] = levels[..., 3] / 65535
        image = Image.fromarray((255 * scaled.clip(0, 1)).round().astype(np.uint8))
    else:
        with Image.open(path) as opened:
            opened.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes much faster at reduced scale
            image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I") or image.mode == "F":
        # Image.convert would clip every level above 255 to white.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 255 if levels.max() > 1 else 1
        if image.mode != "F" or levels.max() > 255:
            white = 65535
        image = Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def describe_decode_error(error: Exception) -> str:
    return "not an image format that Pillow supports" if isinstance(error, Image.UnidentifiedImageError) else str(error)
