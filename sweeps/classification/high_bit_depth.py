"""Images with more than 8 bits per channel: reading their raw levels, and estimating the range that they use."""

import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

OUTLIER_FRACTION = 0.01  # of the images, at each end of the range
MAX_OUTLIER_DISTANCE = 3  # how far outliers may extend the range, as a multiple of its width
# A level is not an isolated pixel if it fills one of these (row, column) patterns: a square, or a line.
PATCHES = (
    ((0, 0), (0, 1), (1, 0), (1, 1)),
    ((0, 0), (0, 1), (0, 2)),
    ((0, 0), (1, 0), (2, 0)),
    ((0, 0), (1, 1), (2, 2)),
    ((0, 2), (1, 1), (2, 0)),
)


def read_raw_levels(path: str | Path) -> NDArray[np.float32] | None:
    """Return the unscaled levels as (H, W) or (H, W, 3 or 4), or None for an image of at most 8 bits per channel."""
    with Image.open(path) as image:
        if image.mode.startswith("I") or image.mode == "F":
            return np.asarray(ImageOps.exif_transpose(image), dtype=np.float32)
        if not image.tile:
            return None
        tile = image.tile[0]
        raw_mode, *extra = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if image.format == "PPM" and raw_mode == "RGB" and extra and extra[0] > 255:
            # Pillow keeps all bits only for grayscale, so read the file as a grayscale image three times as wide.
            header = f"{'P2' if tile.codec_name == 'ppm_plain' else 'P5'} {3 * image.width} {image.height} {extra[0]} "
            with Image.open(io.BytesIO(header.encode() + Path(path).read_bytes()[tile.offset :])) as gray:
                return np.asarray(gray, dtype=np.float32).reshape(image.height, image.width, 3)
    # Pillow keeps only the high byte of each channel. Another raw mode of the same width exposes the low byte.
    if raw_mode == "LA;16B":
        return _read_with_raw_mode(path, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.float32)
    if isinstance(raw_mode, str) and re.fullmatch("RGB[AaX]?;16[BLN]", raw_mode):
        bands, byte_order = raw_mode[:-1].upper(), raw_mode[-1]
        high_bytes = _read_with_raw_mode(path, bands + byte_order)
        low_bytes = _read_with_raw_mode(path, bands + ("L" if byte_order == "B" else "B"))
        return high_bytes.astype(np.float32) * 256 + low_bytes
    return None


def _read_with_raw_mode(path: str | Path, raw_mode: str) -> NDArray[np.uint8]:
    with Image.open(path) as image:
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(ImageOps.exif_transpose(image))


def _compute_robust_max(levels: NDArray[np.float32]) -> float:
    """Return the highest level that all pixels of a patch reach, or NaN if no patch fits."""
    maximum = np.float32("nan")
    for patch in PATCHES:
        height, width = np.maximum(0, levels.shape[:2] - np.max(patch, axis=0))
        shifted = (levels[row : row + height, column : column + width] for row, column in patch)
        maximum = np.fmax.reduce(functools.reduce(np.minimum, shifted), axis=None, initial=maximum)
    return float(maximum)


def summarize_levels(levels: NDArray[np.float32]) -> list[float] | None:
    """Return [minimum, robust minimum, robust maximum, maximum] of an image. Robust values ignore isolated pixels."""
    values = levels[..., :3] if levels.ndim == 3 else levels
    if not (is_finite := np.isfinite(values)).any():
        return None
    values = np.where(is_finite, values, np.float32("nan"))
    minimum, maximum = float(np.nanmin(values)), float(np.nanmax(values))
    low, high = -_compute_robust_max(-values), _compute_robust_max(values)
    return [minimum, *(sorted([low, high]) if np.isfinite(high) else [minimum, maximum]), maximum]


def estimate_pixel_range(summaries: Sequence[Sequence[float]]) -> list[float] | None:
    """Return the overall [minimum, maximum], limited so that outliers such as hot pixels do not darken the rest."""
    minima, lows, highs, maxima = np.reshape(summaries, (-1, 4)).T
    if not len(minima) or minima.min() == maxima.max():
        return None
    low = np.quantile(lows, OUTLIER_FRACTION, method="higher")
    high = np.quantile(highs, 1 - OUTLIER_FRACTION, method="lower")
    margin = MAX_OUTLIER_DISTANCE * (high - low) if high > low else np.inf
    return [float(max(minima.min(), low - margin)), float(min(maxima.max(), high + margin))]
