"""Detection of duplicate images, including re-encoded and resized ones.

Two images are duplicates if their pixels are equal, or if both their coarse colors and their details match. Details
are whitened over the data set, so that a shared feature, such as a garment's outline, does not outweigh the small
differences. All sums are integral or in float64, so that every machine computes the same splits.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

DETAIL_GRID_SIZE = 12
COLOR_GRID_SIZE = 3
NOISE_LEVEL = 4.0  # gray levels; re-encoding causes changes of this size
COVARIANCE_WEIGHT = 0.1
MIN_CORRELATION = 0.97
MAX_COLOR_RMSE = 3.0  # gray levels
BLUR_STRENGTHS = (0.0, 0.05, 0.1, 0.16)  # a downscaled duplicate matches its original at one of these
SORT_COUNT = 32
NEIGHBOR_COUNT = 2
MAX_HAMMING_DISTANCE = 32  # between 256-bit sketches
LUMA_WEIGHTS = [5, 9, 2]  # sixteenths of red, green and blue; JPEG blurs chroma but not luma
PAIR_BATCH_SIZE = 10_000

FloatArray = NDArray[np.float64]
Pairs = NDArray[np.int64]  # (2, pair_count)
DuplicateIds = NDArray[np.int64]  # (2, image_count): the ID of the exact group, and that of the near-duplicate group


def find_duplicates(chunks: Iterable[NDArray[Any]], black: float = 0, white: float = 1) -> DuplicateIds:
    """Group the images in `chunks`, each (N, H, W, C). `black` and `white` give the range of non-uint8 pixels."""
    features = ((compute_checksums(images), *_extract_features(_to_uint8(images, black, white))) for images in chunks)
    checksums, details, colors = map(np.concatenate, zip(*features, strict=True))
    _, unique_rows, exact_ids = np.unique(checksums, return_index=True, return_inverse=True)
    if len(unique_rows) < 2 or not (pairs := _find_near_duplicates(details[unique_rows], colors[unique_rows])).size:
        return np.stack([exact_ids, exact_ids])
    from scipy.sparse import coo_array, csgraph  # slow to import, and most data sets have no near duplicates

    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(unique_rows),) * 2)
    return np.stack([exact_ids, csgraph.connected_components(graph, directed=False)[1][exact_ids]])


def compute_checksums(rows: NDArray[Any]) -> NDArray[np.uint64]:
    return np.array([zlib.crc32(row) << 32 | zlib.adler32(row) for row in np.ascontiguousarray(rows)], np.uint64)


def _to_uint8(images: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    if images.dtype == np.uint8:
        return images
    return ((images - black) * (255 / (white - black or 1))).clip(0, 255).round().astype(np.uint8)


def _make_resize_matrix(length: int, size: int) -> NDArray[np.float32]:
    """Return a triangular filter as a (size, length) matrix of integers, which float32 sums exactly."""
    size = min(size, length)
    distances = (np.arange(length) + 0.5) * size / length - (np.arange(size)[:, None] + 0.5)
    return np.maximum(0, 16 * (1 - np.abs(distances))).round().astype(np.float32)


def _shrink_planes(planes: NDArray[np.float32], size: int) -> FloatArray:
    """Downscale (N, H, W) to at most (N, size, size)."""
    vertical, horizontal = (_make_resize_matrix(length, size) for length in planes.shape[1:])
    total_weights = np.outer(vertical.sum(axis=1), horizontal.sum(axis=1)).astype(np.float64)
    return ((vertical @ planes).astype(np.float64) @ horizontal.T) / total_weights


def _extract_features(images: NDArray[np.uint8]) -> tuple[FloatArray, FloatArray]:
    """Return each image's zero-mean gray details and its coarse colors."""
    planes = [images[..., channel].astype(np.float32) for channel in range(images.shape[-1])]
    weights = LUMA_WEIGHTS if len(planes) == len(LUMA_WEIGHTS) else [1] * len(planes)
    luma = np.sum([weight * plane for weight, plane in zip(weights, planes, strict=True)], axis=0)
    gray = _shrink_planes(luma, DETAIL_GRID_SIZE) / sum(weights)
    colors = np.hstack([_shrink_planes(plane, COLOR_GRID_SIZE).reshape(len(images), -1) for plane in planes])
    return gray - gray.mean(axis=(1, 2), keepdims=True), colors


def _make_blur_matrix(length: int, strength: float) -> FloatArray:
    neighbors = strength * (np.eye(length, k=1) + np.eye(length, k=-1))
    return neighbors + np.diag(1 - neighbors.sum(axis=1))


def _make_whitening_matrix(covariance: FloatArray, grid_shape: tuple[int, ...]) -> FloatArray:
    """Whiten mainly by the DCT power spectrum: the full covariance of a small set would cancel the images."""
    basis = np.kron(*(np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size) for size in grid_shape))
    basis = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    spectral_covariance = basis.T * np.diag(basis @ covariance @ basis.T) @ basis
    variances, axes = np.linalg.eigh(spectral_covariance + COVARIANCE_WEIGHT * covariance)
    return axes / np.sqrt(variances + NOISE_LEVEL**2) @ axes.T


def _find_near_duplicates(grids: FloatArray, colors: FloatArray) -> Pairs:
    details = grids.reshape(len(grids), -1)
    whitening = _make_whitening_matrix(details.T @ details / len(details), grids.shape[1:])
    projections = [
        np.kron(*(_make_blur_matrix(size, strength) for size in grids.shape[1:])) @ whitening
        for strength in BLUR_STRENGTHS
    ]

    def compute_embeddings(rows: NDArray[np.int64], projection: FloatArray) -> FloatArray:
        whitened = details[rows] @ projection
        return whitened / np.linalg.norm(whitened, axis=1, keepdims=True)

    def filter_matches(pairs: Pairs) -> Pairs:
        pairs = pairs[:, np.square(colors[pairs[0]] - colors[pairs[1]]).mean(axis=1) <= MAX_COLOR_RMSE**2]
        first, second = ([compute_embeddings(rows, projection) for projection in projections] for rows in pairs)
        correlations = [(first[0] * blurred).sum(axis=1) for blurred in second]
        correlations += [(second[0] * blurred).sum(axis=1) for blurred in first]
        return pairs[:, np.max(correlations, axis=0) >= MIN_CORRELATION]

    # An image whose details are below NOISE_LEVEL can only be matched exactly.
    detailed_rows = np.flatnonzero(np.einsum("ij,ij->i", details, details) >= NOISE_LEVEL**2 * details.shape[1])
    hyperplanes = projections[-1] @ np.random.RandomState(0).normal(size=(details.shape[1], 256))
    sketches = np.vstack([np.packbits(chunk @ hyperplanes > 0, axis=1) for chunk in np.array_split(details, 32)])
    pairs = detailed_rows[_find_candidate_pairs(sketches[detailed_rows])]
    batches = np.array_split(pairs, 1 + pairs.size // PAIR_BATCH_SIZE, axis=1)
    return np.hstack([filter_matches(batch) for batch in batches])


def _find_candidate_pairs(sketches: NDArray[np.uint8]) -> Pairs:
    """Locality-sensitive hashing: sort by four random bytes of the sketch, and compare only neighbors."""
    rng = np.random.RandomState(0)
    count = len(sketches)
    pair_codes = []
    for _ in range(SORT_COUNT):
        keys = np.ascontiguousarray(sketches[:, rng.permutation(32)[:4]]).view(">u4")[:, 0]
        order = np.sort(keys.astype(np.int64) << 31 | np.arange(count)) & (2**31 - 1)
        words = sketches.view(np.uint64).take(order, axis=0)
        for offset in range(1, NEIGHBOR_COUNT + 1):
            distances = np.einsum("ij->i", np.bitwise_count(words[:-offset] ^ words[offset:]), dtype=int)
            is_close = distances <= MAX_HAMMING_DISTANCE
            pair_codes.append(order[:-offset][is_close] * count + order[offset:][is_close])
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), max(1, count)))
