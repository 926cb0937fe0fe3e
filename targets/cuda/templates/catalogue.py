"""Every CUDA template. A new one is a module in a family's folder that exports `TEMPLATES`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from mlcc.targets.cuda import templates
from mlcc.targets.cuda.templates.base import CudaTemplate


@cache
def template_types() -> tuple[type[CudaTemplate], ...]:
    found: list[type[CudaTemplate]] = []
    for module in pkgutil.walk_packages(templates.__path__, f"{templates.__name__}."):
        found += getattr(importlib.import_module(module.name), "TEMPLATES", ())
    return tuple(found)
