"""The HTML report: one file with its style, script and data inside it, which asks nothing of the network."""

from __future__ import annotations

import json
from importlib.resources import files
from string import Template

from mlcc.description import Json


def render_page(manifest: Json, trace: Json) -> str:
    """The page for a compiled model."""
    data = {"manifest": manifest, **{key: trace[key] for key in ("nodes", "kernels", "sources", "buffers")}}
    data["tasks"] = trace.get("tasks", [])
    # With no `<` left, no name can end the script element or open a comment in it.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(style=_asset("page.css"), script=_asset("page.js"), data=embedded)


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
