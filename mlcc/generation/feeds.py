"""Makes a decoder's inputs from its tokens, by the names that exporters give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mlcc.errors import InputError
from mlcc.runtime import Dimension, Model, Tensor
from mlcc.runtime.arrays import Array

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")
_POSITIONS = ("position_ids", "cache_position", "write_indices")
_USES_CACHE = "use_cache_branch"


class DecoderInputs:
    def __init__(self, model: Model) -> None:
        state = model.state_interface
        if not state.can_sample:
            raise InputError(
                f"{model.name!r} is no language model with state",
                needed="a build that takes tokens and gives 'logits', and keeps its cache",
                hint="mlcc compile MODEL.onnx --state 'past_key_values.*=present.*'",
            )
        self._inputs = {tensor.name: tensor for tensor in model.get_inputs()}
        self._dimensions = {dimension.name: dimension for dimension in model.get_dimensions()}
        self._makers = self._find_makers()

        tokens = next(self._inputs[name] for name, make in self._makers.items() if make is _tokens)
        self.rows, self.chunk = map(self._range, tokens.shape)
        if self.chunk.start > 1:
            raise InputError(
                f"{tokens.name!r} cannot take a single token", hint="compile with a --dim that starts at 1"
            )

        # The second branch of a merged export may have been traced with one token, and so lack its causal mask.
        self.later_chunk = 1 if _USES_CACHE in self._inputs else self.chunk[-1]
        tells_of_padding = all(any(name in self._inputs for name in names) for names in (_MASKS, _POSITIONS[:1]))
        self.takes_unequal_rows = tells_of_padding or not state.pads_in_front

    def feeds(self, tokens: Array, seen: Sequence[int]) -> dict[str, Array]:
        """For `tokens[row]`, after the `seen[row]` that the state has."""
        before = np.array(seen)[:, None]
        arrays = {name: make(tokens, before, self._inputs[name]) for name, make in self._makers.items()}
        return {name: array.astype(self._inputs[name].dtype, copy=False) for name, array in arrays.items()}

    def _find_makers(self) -> dict[str, Callable[[Array, Array, Tensor], Array]]:
        known = dict.fromkeys(_TOKENS, _tokens) | dict.fromkeys(_MASKS, _mask) | dict.fromkeys(_POSITIONS, _positions)
        known[_USES_CACHE] = _uses_cache
        unknown = [tensor for name, tensor in self._inputs.items() if name not in known]
        if len(unknown) == 1 and self._inputs.keys().isdisjoint(_TOKENS):
            known[unknown.pop().name] = _tokens
        if unknown or self._inputs.keys().isdisjoint(name for name, make in known.items() if make is _tokens):
            raise InputError(
                "it is not known what to give the model's inputs",
                found=", ".join(map(repr, self._inputs)),
                needed=f"its tokens, and any of {', '.join((*_MASKS, *_POSITIONS, _USES_CACHE))}",
                hint="context.next_tokens takes any inputs",
            )
        return {name: known[name] for name in self._inputs}

    def _range(self, dim: int | str) -> range:
        size = self._dimensions[dim] if isinstance(dim, str) else Dimension("", dim, dim, dim)
        return range(max(size.low, 1), size.high + 1)


def _tokens(tokens: Array, seen: Array, port: Tensor) -> Array:
    return tokens


def _mask(tokens: Array, seen: Array, port: Tensor) -> Array:
    """A cache of a fixed size fills from its start. One that grows has the padding of its shorter rows in front."""
    if isinstance(capacity := port.shape[-1], int):
        return np.asarray(np.arange(capacity) < seen + tokens.shape[1])
    longest = int(seen.max())
    return np.asarray(np.arange(longest + tokens.shape[1]) >= longest - seen)


def _positions(tokens: Array, seen: Array, port: Tensor) -> Array:
    positions = seen + np.arange(tokens.shape[1])
    if len(port.shape) == 2:
        return positions
    return np.asarray(positions[:, 0] if port.name == "write_indices" else positions[0])


def _uses_cache(tokens: Array, seen: Array, port: Tensor) -> Array:
    return np.full([1] * len(port.shape), seen.any())
