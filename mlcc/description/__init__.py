"""What a build says about itself, as plain data: the manifest, and the trace that `--ir` and `--html` draw on."""

from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

FORMAT = 1
MANIFEST_FILE = "manifest.json"
TRACE_FILE = "trace.json.xz"
RECIPE_FILE = "recipe.json.xz"
PROFILE_FILE = "profile.json"
