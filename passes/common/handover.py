"""What the analyses of one block need to know of the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlcc.passes.common.magnitudes import Magnitude
    from mlcc.passes.common.sensitivity import Need


class Handover(str):
    """The name of a block's input or output, with what was found for that tensor in the whole model.

    Every pass keeps the names of a graph's ports, so this is how those findings outlast any rewrite.
    """

    magnitude: Magnitude
    need: Need
    is_huge: bool
