"""Every kernel template. A new one is a module in templates/ that exports `TEMPLATES`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any

from mlcc.plan.problems import Problem
from mlcc.targets.cuda import templates
from mlcc.targets.cuda.template import Template


@cache
def all_templates() -> dict[str, Template[Any]]:
    modules = (
        importlib.import_module(f"{templates.__name__}.{one.name}") for one in pkgutil.iter_modules(templates.__path__)
    )
    return {template.name: template for module in modules for template in getattr(module, "TEMPLATES", ())}


def templates_for(problem: Problem) -> list[Template[Any]]:
    return [template for template in all_templates().values() if type(problem) is template.solves]
