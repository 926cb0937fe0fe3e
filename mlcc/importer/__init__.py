"""ONNX to IR. Nothing after this package knows about ONNX or its opsets."""

from mlcc.importer.model import ImportedModel, import_for_feeds, import_model
from mlcc.importer.registry import supported_operators
from mlcc.importer.summary import ModelSummary, describe
from mlcc.importer.values import DataDependentError

__all__ = [
    "DataDependentError",
    "ImportedModel",
    "ModelSummary",
    "describe",
    "import_for_feeds",
    "import_model",
    "supported_operators",
]
