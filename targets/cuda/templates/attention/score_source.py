"""Generates the `Score` that `mlcc/attention/scorer.cuh` evaluates."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.types import DType
from mlcc.problems import ACCUMULATOR, AttentionProblem
from mlcc.targets.common.emitter import spell_literal, split_into_lanes
from mlcc.targets.common.score import Score
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method


def score_definition(problem: AttentionProblem, score: Score) -> str:
    """A struct with a loader for each c_type of term, and `inside` and `outside`, which finish one score."""
    reads_memory = any(isinstance(node, sc.Load | sc.Reduction) or sc.lookups_in(node) for node in score.remainder)
    flags = {
        "HAS_LOWEST": score.lowest is not None,
        "HAS_HIGHEST": score.highest is not None,
        "HAS_KEY_TERMS": bool(score.key_terms),
        "HAS_PAIR_TERMS": bool(score.pair_terms),
        "READS_MEMORY": reads_memory,
    }
    numbers = {"SCALE": score.scale, "CEILING": max(score.ceiling, -3e38) if score.must_check_rows else 0.0}

    pair_members, pair_names = _pair_loader(problem, score)
    names = {
        ACCUMULATOR: "dot",
        **{node: f"terms.query.x{number}" for number, node in enumerate(score.query_terms)},
        **{node: f"terms.key.x{number}" for number, node in enumerate(score.key_terms)},
        **pair_names,
    }

    members = [
        *source.constants(flags),
        *(f"static constexpr float {name} = {spell_literal(value, DType.FLOAT32)};" for name, value in numbers.items()),
        index_method(problem, "lowest", score.lowest or 0, {"batch": "int"}),
        index_method(problem, "highest", score.highest or 0, {"batch": "int"}),
        *_scalars(Emitter(problem), "query_terms", "int query", score.query_terms),
        *_key_loaders(problem, score),
        *pair_members,
        source.struct("Terms", ["const QueryTerms& query;", "const KeyTerms& key;", "const PairTerms& pair;"]),
        _score_method(problem, "inside", score.inside, names),
        _score_method(problem, "outside", score.outside, names),
    ]
    return source.struct("Score", members)


def _loader(name: str, parameters: str, types: Sequence[str], lines: Sequence[str], texts: Sequence[str]) -> list[str]:
    """A struct of values, and the function `name` that fills it."""
    struct_name = name.title().replace("_", "")
    signature = f"{struct_name} {name}(const Parameters& p, int batch, {parameters})"
    return [
        source.struct(struct_name, (f"{c_type} x{number};" for number, c_type in enumerate(types))),
        source.method(signature, [*lines, f"return {{{', '.join(texts)}}};"]),
    ]


def _scalars(emitter: Emitter, name: str, parameters: str, values: Sequence[sc.Scalar]) -> list[str]:
    texts = emitter.values(values)
    return _loader(name, parameters, [source.C_TYPES[node.dtype] for node in values], emitter.lines, texts)


def _key_loaders(problem: AttentionProblem, score: Score) -> list[str]:
    """The loads are apart from the arithmetic on them, so that a kernel can do other work in between."""
    emitter = Emitter(problem)
    for number, node in enumerate(score.key_loads):
        emitter.bind(node, f"loads.x{number}")
    return [
        *_scalars(Emitter(problem), "key_loads", "int key", score.key_loads),
        *_scalars(emitter, "key_terms", "int key, const KeyLoads& loads", score.key_terms),
    ]


def _pair_loader(problem: AttentionProblem, score: Score) -> tuple[list[str], dict[sc.Scalar, str]]:
    """Loads for two adjacent keys at once. Also returns how to spell each term, given `lane`."""
    chunk, lane, in_bounds = split_into_lanes(score.key, 2)
    emitter = Emitter(problem, lane)
    types, texts, names = [], [], {}
    for number, node in enumerate(score.pair_terms):
        both = sc.masked(sc.substitute(node, ix.bind([score.key], [chunk * 2 + lane])), in_bounds)
        c_type, text = emitter.load(both) if isinstance(both, sc.Load) else (source.C_TYPES[both.dtype], "0")
        types.append(c_type)
        texts.append(text)
        names[node] = f"terms.pair.x{number}" + ("[lane]" if emitter.varies(both) else "")
    return _loader("pair_terms", "int query, int chunk", types, emitter.lines, texts), names


def _score_method(problem: AttentionProblem, name: str, value: sc.Scalar, names: dict[sc.Scalar, str]) -> str:
    emitter = Emitter(problem)
    for node, text in names.items():
        emitter.bind(node, text)
    result = emitter.value(value)
    signature = f"float {name}(const Parameters& p, int batch, int query, int key, int lane, float dot, Terms terms)"
    return source.method(signature, [*emitter.lines, f"return {result};"])
