"""Chooses how each activation becomes codes: whether its outliers are smoothed, and where its range is clipped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Array, DType
from mlcc.quantiser.observing import Channels
from mlcc.quantiser.settings import Method, Scheme

_BINS = 4096
_PERCENTILE = 0.9999
_MOST_CLIPPED = 0.001
_THRESHOLDS = np.geomspace(1, 1 / 16, 97)  # Shares of the greatest magnitude.
_STRENGTHS = 0.35, 0.5, 0.65, 0.8
_MOST_SMOOTHED_NOISE = 0.6  # Of that without smoothing, which saves a multiplication.
_HEADROOM = 1.5  # Smoothing takes many channels to the end of the range, which other samples would then pass.
_FLOAT8 = DType.FLOAT8_E4M3


@dataclass(frozen=True)
class Activation:
    """The conversion of one tensor, which is first divided by `smoothing` if it has any. Bytes are unsigned."""

    scale: float
    zero: Array  # It has the codes' type.
    smoothing: Array | None = None

    @staticmethod
    def covering(scheme: Scheme, low: float, high: float, smoothing: Array | None = None) -> Activation:
        if scheme is Scheme.FP8:
            return Activation(max(-low, high) / _FLOAT8.largest or 1, np.zeros((), _FLOAT8.numpy), smoothing)
        scale = (high - low) / 255 or 1
        return Activation(scale, np.array(round(-low / scale), np.uint8), smoothing)

    def steps(self, values: Array) -> Array:
        """The values in units of the scale, as their codes give them back."""
        if self.zero.dtype == np.uint8:
            return np.asarray(np.clip(np.rint(values / self.scale), -int(self.zero), 255 - int(self.zero)))
        clipped = np.clip(values / self.scale, -_FLOAT8.largest, _FLOAT8.largest)
        return np.asarray(clipped.astype(_FLOAT8.numpy).astype(np.float64))


def smoothing_for(channels: Channels, weights: Sequence[Array]) -> Array | None:
    """A divisor for each channel, which moves part of its range into the weights `[outputs, taps, channels]`.

    This is SmoothQuant, at the strength that is predicted to leave the least noise in the outputs. None if no channel
    stands out enough.
    """
    magnitudes = [np.abs(own.astype(np.float32)) for own in weights]
    matrix = np.concatenate([own.max(1) for own in magnitudes])
    energies = sum(np.square(own).sum((0, 1)) for own in magnitudes)
    taps = np.concatenate([np.full(len(own), own.shape[1]) for own in magnitudes])
    peaks, weight_peaks = np.maximum(-channels.low, channels.high), matrix.max(0)
    if not peaks.any() or not weight_peaks.any():
        return None
    peaks, weight_peaks = (np.maximum(x, x.max() * 1e-4) for x in (peaks, weight_peaks))

    def noise(divisors: Array, headroom: float) -> float:
        step = headroom * ((channels.high / divisors).max() - (channels.low / divisors).min()) / 255
        weight_steps = (matrix * divisors).max(1) / 127
        of_weights = (np.square(weight_steps) * taps).sum() * (channels.mean_squares / divisors**2).sum()
        return float(step**2 * (energies * divisors**2).sum() + of_weights)

    def divisors(strength: float) -> Array:
        """None is below 1, since a channel that is quiet in the samples need not be so in other data."""
        balancing = peaks**strength / weight_peaks ** (1 - strength)
        shrunk = np.maximum(peaks / np.median(peaks), 1)
        return np.asarray(np.clip(balancing / np.median(balancing), 1, shrunk))

    best = min(map(divisors, _STRENGTHS), key=lambda own: noise(own, _HEADROOM))
    return best if noise(best, _HEADROOM) < _MOST_SMOOTHED_NOISE * noise(np.ones_like(best), 1) else None


class Histogram:
    """Of a tensor's values after smoothing. Zeros are left out, since every range holds them exactly."""

    def __init__(self, channels: Channels, smoothing: Array | None) -> None:
        self.smoothing = smoothing
        self.low, self.high = float(self._smoothed(channels.low).min()), float(self._smoothed(channels.high).max())
        self._width = (self.high - self.low) / _BINS or 1
        self._centres = self.low + (np.arange(_BINS) + 0.5) * self._width
        self._counts = np.zeros(_BINS)

    def _smoothed(self, values: Array) -> Array:
        return values if self.smoothing is None else values / self.smoothing

    def add(self, rows: Array) -> None:
        values = self._smoothed(rows).ravel(order="K")
        bins = ((values - self.low) / self._width).astype(np.intp).clip(0, _BINS - 1)
        self._counts += np.bincount(bins, values != 0, _BINS)

    def conversion(self, scheme: Scheme, method: Method) -> Activation:
        def within(low: float, high: float) -> Activation:
            return Activation.covering(scheme, min(max(low, self.low), 0), max(min(high, self.high), 0), self.smoothing)

        if self.smoothing is not None:
            return Activation.covering(scheme, _HEADROOM * self.low, _HEADROOM * self.high, self.smoothing)
        if method is Method.MINMAX or not self._counts.any():
            return within(self.low, self.high)
        if method is Method.PERCENTILE:
            shares = np.cumsum(self._counts) / self._counts.sum()
            low, high = self._centres[np.searchsorted(shares, [1 - _PERCENTILE, _PERCENTILE])]
            return within(low - self._width / 2, high + self._width / 2)

        limits = _THRESHOLDS * max(-self.low, self.high)
        if method is Method.ENTROPY:  # Left free, it would clip away a whole channel that is large and nearly constant.
            clipped = (np.abs(self._centres) > limits[:, None]) @ self._counts
            limits = limits[clipped <= _MOST_CLIPPED * self._counts.sum()]
        candidates = (within(-limit, limit) for limit in limits)
        return min(candidates, key=self._squared_error if method is Method.MSE else self._divergence)

    def _squared_error(self, conversion: Activation) -> float:
        return float(self._counts @ np.square(conversion.steps(self._centres) * conversion.scale - self._centres))

    def _divergence(self, conversion: Activation) -> float:
        """Kullback and Leibler's, from the clipped values to what codes make of those that were inside the range."""
        steps = conversion.steps(self._centres)
        ends = np.flatnonzero(steps != steps[0])[:1] - 1, np.flatnonzero(steps != steps[-1])[-1:] + 1
        first, last = int(ends[0].sum()), int(ends[1].sum())
        inside = self._counts[first : last + 1]
        clipped = inside.copy()
        clipped[[0, -1]] += self._counts[:first].sum(), self._counts[last + 1 :].sum()

        _, codes = np.unique(steps[first : last + 1], return_inverse=True)
        spread = (np.bincount(codes, inside) / np.maximum(np.bincount(codes, clipped > 0), 1))[codes]
        p, q = (np.maximum(x[clipped > 0], 1e-4) for x in (clipped, spread))
        return float(p / p.sum() @ np.log(p / p.sum() / (q / q.sum())))
