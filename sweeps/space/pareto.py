"""Orders points by Pareto dominance and crowding distance, as NSGA-II does (Deb et al., 2002). Lower is better."""

import bisect
import math
import operator
from collections.abc import Mapping

Point = tuple[float, ...]


def rank_points(points: Mapping[int, Point]) -> dict[int, tuple[int, float]]:
    """Return, for each key, the index of its non-dominated front and its negated crowding distance in that front."""
    fronts: list[list[Point]] = []
    for point in sorted(set(points.values())):  # only an earlier point can dominate a later one
        index = _find_front(fronts, point)
        if index == len(fronts):
            fronts.append([])
        fronts[index].append(point)
    ranks = {
        point: (index, -distance)
        for index, front in enumerate(fronts)
        for point, distance in _compute_crowding_distances(front).items()
    }
    return {key: ranks[point] for key, point in points.items()}


def _find_front(fronts: list[list[Point]], point: Point) -> int:
    """Return the index of the first front that does not dominate `point`."""

    def is_undominated(front: list[Point]) -> bool:
        rivals = front[-1:] if len(point) == 2 else reversed(front)  # in the plane, the last has the lowest y
        return not any(all(map(operator.le, rival, point)) for rival in rivals)

    return bisect.bisect_left(fronts, True, key=is_undominated)


def _compute_crowding_distances(front: list[Point]) -> dict[Point, float]:
    """Sum the gaps between each point's neighbors, relative to each axis's range. An axis's best point has infinity."""
    distances = dict.fromkeys(front, 0.0)
    for axis in range(len(front[0])):
        ordered = sorted(front, key=operator.itemgetter(axis))
        span = ordered[-1][axis] - ordered[0][axis]
        distances[ordered[0]] = math.inf
        if 0 < span < math.inf:
            for previous, point, following in zip(ordered, ordered[1:], [*ordered[2:], ordered[-1]], strict=False):
                distances[point] += (following[axis] - previous[axis]) / span
    return distances
