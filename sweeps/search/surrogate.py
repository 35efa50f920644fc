"""A small Gaussian process, with a Matérn 3/2 kernel and a length scale for each axis.

It is fitted for every suggestion, in milliseconds. scikit-learn's has no categories, and Optuna's needs torch.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]
# The medians of log-normal priors, for targets with a variance of 1 on axes from 0 to 1.
LENGTH_SCALE, NOISE = 0.7, 0.2
FITTING_STEPS, MAX_STEP = 12, 0.3


@dataclass(frozen=True)
class Points:
    positions: Vector  # points × axes
    is_ordered: NDArray[np.bool_]

    def compute_squared_distances(self, others: "Points") -> Vector:
        """Return an array of shape (points, others, axes). Different categories are at a distance of 1."""
        distances = self.positions[:, None] - others.positions[None]
        return np.where(self.is_ordered, distances**2, distances != 0)


def _compute_matern(squared_distance: Vector) -> tuple[Vector, Vector]:
    """Return the kernel, and the common factor of its derivatives."""
    distance = np.sqrt(3 * squared_distance)
    decay = np.exp(-distance)
    return (1 + distance) * decay, 3 * decay


@dataclass(frozen=True)
class Surrogate:
    length_scales: Vector
    noise: float

    @classmethod
    def fit(cls, points: Points, targets: Vector, steps: int = FITTING_STEPS) -> Self:
        """Maximize the posterior of the hyperparameters by gradient ascent, starting at the prior's medians."""
        distances, count = points.compute_squared_distances(points), len(targets)
        prior = np.log([*[LENGTH_SCALE] * distances.shape[2], NOISE])
        log_params = prior.copy()
        for _ in range(steps):
            weights, noise = np.exp(-2 * log_params[:-1]), np.exp(log_params[-1])
            kernel, slope = _compute_matern(distances @ weights)
            inverse = np.linalg.inv(kernel + noise * np.eye(count))
            solved = inverse @ targets
            kernel_gradient = (np.outer(solved, solved) - inverse) / 2
            gradient = np.append(
                np.tensordot(kernel_gradient * slope, distances) * weights, np.trace(kernel_gradient) * noise
            ) - (log_params - prior)
            log_params += np.clip(gradient / (2 + count / 10), -MAX_STEP, MAX_STEP)
        return cls(np.exp(log_params[:-1]), float(np.exp(log_params[-1])))

    def _compute_kernel(self, first: Points, second: Points) -> Vector:
        return _compute_matern(first.compute_squared_distances(second) @ self.length_scales**-2)[0]

    def _solve_covariance(self, observed: Points, right: Vector) -> Vector:
        return np.linalg.solve(self._compute_kernel(observed, observed) + self.noise * np.eye(len(right)), right)

    def compute_log_likelihood(self, observed: Points, targets: Vector) -> float:
        """Return the log marginal likelihood, up to a constant."""
        covariance = self._compute_kernel(observed, observed) + self.noise * np.eye(len(targets))
        return float(-targets @ np.linalg.solve(covariance, targets) - np.linalg.slogdet(covariance)[1]) / 2

    def predict_mean(self, observed: Points, targets: Vector, query_points: Points) -> Vector:
        return self._compute_kernel(query_points, observed) @ self._solve_covariance(observed, targets)

    def predict_deviation(self, observed: Points, query_points: Points) -> Vector:
        """Return the predictive standard deviation. It needs no targets, so `observed` may include running trials."""
        kernel = self._compute_kernel(observed, query_points)
        return np.sqrt(np.maximum(0, 1 - (kernel * self._solve_covariance(observed, kernel)).sum(0)))
