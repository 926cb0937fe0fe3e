"""All that calibration decides: the schemes that each layer may have, and its conversions under each."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np

from mlcc.ir import Array
from mlcc.quantiser.activations import Activation, Histogram, smoothing_for
from mlcc.quantiser.observing import Channels, Observer
from mlcc.quantiser.rounding import Grid, Rounded, fit_codebook, round_matrix
from mlcc.quantiser.samples import Samples
from mlcc.quantiser.settings import Group, Method, Scheme, Settings
from mlcc.quantiser.source import Layer, Source, Tap

_FEWEST_CHANNELS = 8  # Convolutions of fewer have few weights, and gain only from integer products.


class Recipe:
    def __init__(self, source: Source, settings: Settings, samples: Samples | None, bound: int) -> None:
        self.source, self.settings = source, settings
        self.ladders = {layer: ladder for layer in source.layers if (ladder := self._ladder(layer))}
        self.activations: dict[Tap, Activation] = {}
        self._channels: dict[Tap, Channels] = {}

        if samples and settings.scheme is not Scheme.W8:
            narrowest = [layer for layer, ladder in self.ladders.items() if ladder[0] is settings.scheme]
            observer = Observer(source, narrowest, samples, bound)
            self._channels = observer.channels(with_products=settings.scheme.bits == 4)
            if settings.scheme.quantises_activations:
                self._calibrate(observer, narrowest)

    def _ladder(self, layer: Layer) -> list[Scheme]:
        """Narrowest first. After the last comes the layer as it is."""
        scheme = self.settings.scheme
        if layer.is_table:
            return [Scheme.W8]
        if layer.is_convolution and layer.weights.dims[1] < _FEWEST_CHANNELS:
            return [scheme] if scheme is Scheme.INT8 else []
        return list(dict.fromkeys([scheme, Scheme.W8]))

    def _calibrate(self, observer: Observer, layers: list[Layer]) -> None:
        readers: defaultdict[Tap, list[Layer]] = defaultdict(list)
        for layer in layers:
            for tap in layer.taps:
                readers[tap].append(layer)

        histograms = {tap: Histogram(self._channels[tap], self._smoothing(tap, own)) for tap, own in readers.items()}
        if self.settings.method is not Method.MINMAX:
            observer.run("finding ranges", lambda tap, rows: histograms[tap].add(rows))
        self.activations = {
            tap: x.conversion(self.settings.scheme, self.settings.method) for tap, x in histograms.items()
        }

    def _smoothing(self, tap: Tap, readers: list[Layer]) -> Array | None:
        if self.settings.scheme is not Scheme.INT8 or tap.is_image or any(len(layer.taps) > 1 for layer in readers):
            return None
        divisors = smoothing_for(self._channels[tap], [self.matrix(layer, "channel") for layer in readers])
        return None if divisors is None else divisors.clip(1e-3, 1e3)

    # ---- Weights ----

    def group(self, layer: Layer, scheme: Scheme) -> Group:
        return self.settings.group if scheme is self.settings.scheme and not layer.is_table else "channel"

    def matrix(self, layer: Layer, group: Group) -> Array:
        """A row for each output channel. ONNX has groups along one axis, so for those each tap is a row of its own."""
        weights = np.moveaxis(self.source.values(layer), layer.summed_axis, -1)
        return weights.reshape(-1, weights.shape[-1]) if isinstance(group, int) else weights.reshape(len(weights), -1)

    def grid(self, scheme: Scheme) -> Grid:
        return self._codebook_grid if scheme is Scheme.KMEANS4 else Grid(scheme)

    @cached_property
    def _codebook_grid(self) -> Grid:
        layers, group = (
            [layer for layer, ladder in self.ladders.items() if Scheme.KMEANS4 in ladder],
            self.settings.group,
        )
        return Grid(Scheme.KMEANS4, fit_codebook((self.matrix(layer, group) for layer in layers), len(layers), group))

    def rounded(self, layer: Layer, scheme: Scheme) -> tuple[Rounded, float]:
        """The layer's `matrix`, times any smoothing of its input; and the relative error of rounding that."""
        group = self.group(layer, scheme)
        matrix = self.matrix(layer, group)
        if scheme.quantises_activations and (smoothing := self.activations[layer.taps[0]].smoothing) is not None:
            matrix = (matrix * smoothing).astype(matrix.dtype)

        importance = products = None
        if scheme.bits == 4 and self._channels and not layer.is_convolution:
            importance = np.sum([self._channels[tap].mean_squares for tap in layer.taps], 0)
            products = np.sum([np.asarray(self._channels[tap].products) for tap in layer.taps], 0)

        searches = self.settings.method is not Method.MINMAX
        result = round_matrix(
            matrix, self.grid(scheme), group, searches=searches, importance=importance, products=products
        )
        exact = matrix.astype(np.float32)
        return result, float(np.linalg.norm(result.values - exact) / (np.linalg.norm(exact) or 1))
