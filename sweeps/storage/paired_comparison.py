"""Compares two trials on the validation examples that each classified correctly."""

import base64
import math
import zlib
from typing import TypedDict

NORMAL_95 = 1.96


class ExampleOutcomes(TypedDict):
    """The metric is the mean of the groups' accuracies. The keys are stored in the journal."""

    groups: list[int]  # the size of each group; the examples are ordered by group
    right: str  # one bit for each example, compressed


def pack_outcomes(bits: bytes, groups: list[int]) -> ExampleOutcomes:
    """Compress `bits`, whose first byte has the first example in its lowest bit."""
    return {"groups": groups, "right": base64.b64encode(zlib.compress(bits)).decode()}


def _unpack_bits(outcomes: ExampleOutcomes) -> int:
    return int.from_bytes(zlib.decompress(base64.b64decode(outcomes["right"])), "little")


def is_significantly_different(first: ExampleOutcomes, second: ExampleOutcomes) -> bool:
    """Apply McNemar's test at 95%, with a continuity correction and the metric's weight for each example."""
    first_bits, second_bits = _unpack_bits(first), _unpack_bits(second)
    difference, variance, min_step = 0.0, 0.0, math.inf
    for size in first["groups"]:
        mask = (1 << size) - 1
        wins = (first_bits & ~second_bits & mask).bit_count()
        losses = (second_bits & ~first_bits & mask).bit_count()
        if wins or losses:
            difference += (wins - losses) / size
            variance += (wins + losses) / size**2
            min_step = min(min_step, 1 / size)
        first_bits, second_bits = first_bits >> size, second_bits >> size
    return abs(difference) - min_step > NORMAL_95 * math.sqrt(variance)
