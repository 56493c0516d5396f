"""Where a moving thing will be: a Kalman filter with constant velocity, which is the same along both axes."""

from __future__ import annotations

from dataclasses import dataclass

# Standard deviations. Lengths are in the thing's own sizes, and times in the usual interval between frames.
JITTER = 0.07  # of a measured position
_FIRST_SPEED = 0.7
_LEAST_ACCELERATION = 0.012
_VAGUEST = 1.5  # of a position, however long the thing has been out of sight


@dataclass(slots=True)
class Motion:
    """Positions are complex numbers, in pixels."""

    position: complex
    velocity: complex = 0j
    position_variance: float = JITTER**2
    covariance: float = 0.0
    velocity_variance: float = _FIRST_SPEED**2
    surprise: float = 0.0  # the recent mean square of its errors beyond their jitter, which shows an erratic mover

    @property
    def variance(self) -> float:
        """Of where it will be measured."""
        return min(self.position_variance, _VAGUEST**2) + JITTER**2 + self.surprise / 2

    def predict(self, interval: float) -> None:
        noise = (_LEAST_ACCELERATION**2 + self.surprise / 4) * interval
        self.position += self.velocity * interval
        self.position_variance += interval * (2 * self.covariance + interval * (self.velocity_variance + noise / 3))
        self.covariance += interval * (self.velocity_variance + noise / 2)
        self.velocity_variance += noise

    def update(self, measured: complex, size: float, doubt: float) -> None:
        """`doubt` is the measurement's variance beyond its jitter."""
        error, total = measured - self.position, self.position_variance + JITTER**2 + doubt
        if self.position_variance < _FIRST_SPEED**2 / 4:  # or else it had no idea, and is not surprised
            self.surprise += 0.2 * (max(abs(error / size) ** 2 / 2 - 2 * (JITTER**2 + doubt), 0) - self.surprise)
        gain, velocity_gain = self.position_variance / total, self.covariance / total
        self.position += gain * error
        self.velocity += velocity_gain * error
        self.velocity_variance -= velocity_gain * self.covariance
        self.position_variance *= 1 - gain
        self.covariance *= 1 - gain
