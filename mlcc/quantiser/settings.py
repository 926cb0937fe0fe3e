"""What `mlcc quantize` is asked for."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, TypeAlias, TypeVar

from mlcc.errors import InputError
from mlcc.passes.quantised.weights import GROUP_MULTIPLE

Group: TypeAlias = int | Literal["channel", "tensor"]  # What shares a scale: so many weights along the sum, or more.
Choice = TypeVar("Choice", bound=StrEnum)

_USUAL_GROUP = 64


class Scheme(StrEnum):
    """How one layer is stored and multiplied."""

    INT8 = "int8"
    FP8 = "fp8"
    W8 = "w8"
    W4 = "w4"
    KMEANS4 = "kmeans4"

    @property
    def quantises_activations(self) -> bool:
        return self in (Scheme.INT8, Scheme.FP8)

    @property
    def bits(self) -> int:
        return 4 if self in (Scheme.W4, Scheme.KMEANS4) else 8


class Method(StrEnum):
    """How the range of an activation is found. Only `MINMAX` rounds each weight plainly to its nearest code."""

    MINMAX = "minmax"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    MSE = "mse"


@dataclass(frozen=True)
class Settings:
    scheme: Scheme
    method: Method
    group: Group
    max_error: float | None

    @staticmethod
    def parse(
        format: str, method: str | None, group: int | str | None, max_error: float | None, *, has_samples: bool
    ) -> Settings:
        scheme = _choice(Scheme, format, "--format")
        if max_error is not None and not 0 < max_error < math.inf:
            raise InputError(f"--max-error {max_error} is not a positive number", hint="0.01 allows an error of 1%")
        if not has_samples and (scheme.quantises_activations or max_error is not None):
            flag = "--max-error" if max_error is not None else f"--format {scheme}"
            raise InputError(f"{flag} needs samples of the model's inputs", hint="--calibration DATA.npz")
        return Settings(scheme, _choice(Method, method or Method.MSE, "--method"), _group(scheme, group), max_error)

    @property
    def least_opset(self) -> int:
        return 13 if self.scheme in (Scheme.INT8, Scheme.W8) and not isinstance(self.group, int) else 21


def _choice(kind: type[Choice], text: str, flag: str) -> Choice:
    try:
        return kind(str(text).strip().lower())
    except ValueError:
        raise InputError(f"{flag} {text!r} is unknown", needed=f"one of {', '.join(kind)}") from None


def _group(scheme: Scheme, given: int | str | None) -> Group:
    text = str(given).strip().lower()
    if given is None:
        return _USUAL_GROUP if scheme.bits == 4 else "channel"
    if text in ("channel", "tensor"):
        return "channel" if text == "channel" else "tensor"

    if not text.isdecimal() or int(text) == 0 or int(text) % GROUP_MULTIPLE:
        raise InputError(f"--group {given} cannot be used", needed=f"a multiple of {GROUP_MULTIPLE}, channel or tensor")
    if scheme.quantises_activations:
        message = f"--format {scheme} multiplies codes, so its scales cannot change along a sum"
        raise InputError(message, needed="--group channel or tensor", hint="--format w8, which has groups")
    return int(text)
