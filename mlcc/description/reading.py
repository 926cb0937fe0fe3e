"""Answers the questions that several readers of a manifest have. An older manifest has no state and one plan."""

from __future__ import annotations

from mlcc.description import Json


def kernels_of_a_run(manifest: Json) -> list[Json]:
    return _of_a_run(manifest["kernels"], manifest)


def transfers_of_a_run(manifest: Json) -> list[Json]:
    return _of_a_run(manifest.get("transfers", []), manifest)


def _of_a_run(entries: list[Json], manifest: Json) -> list[Json]:
    """All but those of the plans that a run at the usual sizes does not take."""
    return [entry for entry in entries if entry.get("plan") in (None, manifest.get("usual_plan"))]


def state_of(manifest: Json) -> list[Json]:
    return list((manifest.get("state") or {}).get("tensors", ()))


def file_inputs(manifest: Json) -> list[Json]:
    """The build's inputs, and those that have become its state."""
    return [*manifest["inputs"], *({**tensor, "optional": False} for tensor in state_of(manifest))]


def file_outputs(manifest: Json) -> list[Json]:
    return [*manifest["outputs"], *({**tensor, "name": tensor["output"]} for tensor in state_of(manifest))]


def file_sizes(manifest: Json) -> list[Json]:
    return [*manifest["sizes"], *(manifest.get("state") or {}).get("sizes", ())]
