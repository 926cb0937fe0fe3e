"""Tiny language models with random weights, whose caches are spelled as each kind of exporter spells them."""

import itertools
from functools import cache

import numpy as np
import onnx
import onnxruntime

from mlcc.compiler import lower
from mlcc.flags import parse_options
from mlcc.importer import import_model
from mlcc.schedules.database import Database
from tests.support.commands import normal, parse_model
from tests.support.execution import backend_for, load_executable

STATE = "past_key_values.*=present.*"
VOCABULARY, WIDTH, HEADS, HEAD, POSITIONS, LAYERS = 72, 64, 2, 32, 48, 2
DIMS = {"batch": (1, 1, 3), "sequence_length": (1, 1, 20), "past_sequence_length": (0, 8, 40)}

_CACHES = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
_CONSTANTS = """<int64[4] heads = {0, 0, 2, 32}, int64[3] joined = {0, 0, 64}, int64[1] first = {1},
    int64[1] second = {2}, int64[2] middle = {1, 2}, int64 one = {1}, int64 zero = {0}, float lowest = {-3e38},
    float scale = {0.2}>"""

# Each has what comes before the layers, and then a layer's way from `q`, `k` and `v` to `mixed`.
_MASK = """
    sizes = Shape(attention_mask)  total = Gather(sizes, one)  new_sizes = Shape(input_ids)
    new = Gather(new_sizes, one)  old = Sub(total, new)  keys = Range(zero, total, one)  rows = Range(old, total, one)
    queries = Unsqueeze(rows, first)  causal = LessOrEqual(keys, queries)  kept = Cast<to = 9>(attention_mask)
    padding = Unsqueeze(kept, middle)  seen = And(causal, padding)"""
_SPLIT = "".join(f" {x}1# = Reshape({x}#, heads)  {x}2# = Transpose<perm = [0, 2, 1, 3]>({x}1#)" for x in "qkv")
_MERGE = "m1# = Transpose<perm = [0, 2, 1, 3]>(m#)  mixed# = Reshape(m1#, joined)"
_ATTEND = f"""
    kt# = Transpose<perm = [0, 1, 3, 2]>("present.#.key")  dots# = MatMul(q2#, kt#)  scaled# = Mul(dots#, scale)
    scores# = Where(seen, scaled#, lowest)  weights# = Softmax(scores#)  m# = MatMul(weights#, "present.#.value")
    {_MERGE}"""
_APPEND = """
    "present.#.key" = Concat<axis = 2>("past_key_values.#.key", k2#)
    "present.#.value" = Concat<axis = 2>("past_key_values.#.value", v2#)"""
_STYLES = {
    "concat": (_MASK, _SPLIT + _APPEND + _ATTEND),
    "attention": (
        _MASK,
        """mixed#, "present.#.key", "present.#.value" = Attention<q_num_heads = 2, kv_num_heads = 2>
            (q#, k#, v#, seen, "past_key_values.#.key", "past_key_values.#.value")""",
    ),
    "genai": (
        """counts = ReduceSum<keepdims = 0>(attention_mask, first)  lasts = Sub(counts, one)  last = Cast<to = 6>(lasts)
        sizes = Shape(attention_mask)  length = Gather(sizes, one)  total = Cast<to = 6>(length)""",
        """mixed#, "present.#.key", "present.#.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2>
            (q#, k#, v#, "past_key_values.#.key", "past_key_values.#.value", last, total)""",
    ),
    "static": (
        """starts = Gather<axis = 1>(position_ids, zero)  room = Constant<value_int = 24>()
        keys = Range(zero, room, one)  q_rows = Unsqueeze(position_ids, second)  queries = Unsqueeze(q_rows, first)
        seen = LessOrEqual(keys, queries)""",
        f"""{_SPLIT} "present.#.key" = TensorScatter("past_key_values.#.key", k2#, starts)
        "present.#.value" = TensorScatter("past_key_values.#.value", v2#, starts) {_ATTEND}""",
    ),
}  # fmt: skip
_NO_CACHE = _SPLIT + ' "present.#.key" = Identity(k2#)  "present.#.value" = Identity(v2#)' + _ATTEND


def _body(prelude, attention):
    layer = f"""
        n# = LayerNormalization(x#, gain)  q# = MatMul(n#, wq#)  k# = MatMul(n#, wk#)  v# = MatMul(n#, wv#) {attention}
        o# = MatMul(mixed#, wo#)  y# = Add(x#, o#)  up# = MatMul(y#, wu#)  h# = Tanh(up#)  d# = MatMul(h#, wd#)
        x@ = Add(y#, d#)"""
    layers = "".join(layer.replace("#", str(number)).replace("@", str(number + 1)) for number in range(LAYERS))
    return f"""words = Gather(table, input_ids)  places = Gather(positions, position_ids)  x0 = Add(words, places)
        {prelude} {layers} last_state = LayerNormalization(x{LAYERS}, final_gain)  head = Transpose(table)
        logits = MatMul(last_state, head)"""


@cache
def language_model(style, head=HEAD, mask_length="total_sequence_length"):
    """The styles are those above, and `merged`: an If between `concat` and a decoder that has no past."""
    past = 24 if style == "static" else "past_sequence_length"
    inputs = ["int64[batch, sequence_length] input_ids", "int64[batch, sequence_length] position_ids"]
    inputs += [f"int64[batch, {mask_length}] attention_mask"] * (style != "static")
    inputs += [f'float[batch, 2, {past}, {head}] "past_key_values.{name}"' for name in _CACHES]
    outputs = [f"float[batch, sequence_length, {VOCABULARY}] logits"]
    outputs += [f'float[batch, 2, present_length, {head}] "present.{name}"' for name in _CACHES]

    if style == "merged":
        inputs.append("bool[1] use_cache_branch")
        names = ", ".join(["logits", *(f'"present.{name}"' for name in _CACHES)])
        sides = [
            f"side () => ({names}) {{ {_body(_MASK, way)} }}".replace("logits", "own").replace("present", "new")
            for way in (_STYLES["concat"][1], _NO_CACHE)
        ]
        body = f"{names} = If<then_branch = {sides[0]}, else_branch = {sides[1]}>(use_cache_branch)"
    else:
        body = _body(*_STYLES[style])

    model = parse_model(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {_CONSTANTS} {{ {body} }}", **_weights())
    model.opset_import[0].version = 24
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def _weights():
    shapes = {f"w{x}{layer}": (WIDTH, WIDTH) for layer in range(LAYERS) for x in "qkvoud"}
    matrices = {name: normal(*shape, seed=seed, scale=0.25) for seed, (name, shape) in enumerate(shapes.items())}
    tables = {"table": normal(VOCABULARY, WIDTH, seed=50, scale=0.3), "positions": normal(POSITIONS, WIDTH, seed=51)}
    return {**matrices, **tables, "gain": 1 + normal(WIDTH, scale=0.1), "final_gain": np.ones(WIDTH, np.float32)}


def lowered(model, target="cpu", precision="fp32", emulate=False, **flags):
    options = parse_options(precision, {"state": [STATE], "dims": DIMS, **flags})
    backend = backend_for(target, emulate=emulate or target == "cpu")
    return lower(import_model(model, options).graph, options, Database.load(backend)), backend


def load(model, target="cpu", precision="fp32", **flags):
    return load_executable(*lowered(model, target, precision, **flags))


class Oracle:
    """onnxruntime, with the state handed from each run to the next."""

    def __init__(self, model, pairs=None):
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.pairs = pairs or {f"past_key_values.{name}": f"present.{name}" for name in _CACHES}
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}
        self.state = {}

    def run(self, feeds):
        """The outputs that are not state."""
        rows = len(next(iter(feeds.values())))
        for name in self.pairs.keys() - self.state.keys():
            shape = [{"batch": rows, "head": HEAD}.get(x, x if isinstance(x, int) else 0) for x in self.shapes[name]]
            self.state[name] = np.zeros(shape, np.float32)
        names = [port.name for port in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, feeds | self.state), strict=True))
        self.state = {name: outputs.pop(output) for name, output in self.pairs.items()}
        return list(outputs.values())

    def feeds(self, tokens, seen, padding=0):
        """For `tokens[row]` after `seen` others, of which a row's first `padding` are masked."""
        tokens, padding = np.array(tokens, np.int64), np.reshape(padding, (-1, 1))
        places = np.broadcast_to(np.arange(seen + tokens.shape[1]) - padding, (len(tokens), seen + tokens.shape[1]))
        feeds = {"input_ids": tokens, "position_ids": np.maximum(places[:, seen:], 0)}
        feeds |= {"attention_mask": (places >= 0).astype(np.int64), "use_cache_branch": np.array([seen > 0])}
        return {name: array for name, array in feeds.items() if name in self.shapes}


def greedy(model, prompt, count):
    """onnxruntime's continuation of one prompt."""

    def tokens():
        oracle, new, seen = Oracle(model), list(prompt), 0
        while True:
            (logits,) = oracle.run(oracle.feeds([new], seen))
            new, seen = [int(logits[0, -1].argmax())], seen + len(new)
            yield new[0]

    return list(itertools.islice(tokens(), count))


def some_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=shape).tolist()
