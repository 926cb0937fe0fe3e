"""Small models whose sizes do not divide evenly among 2 or 4 devices."""

import numpy as np

from tests.support.commands import normal, parse_model


def weights(**shapes):
    return {
        name: normal(*shape, seed=seed, scale=shape[-1] ** -0.5) for seed, (name, shape) in enumerate(shapes.items())
    }


def cnn(batch="batch"):
    text = f"""cnn (float[{batch}, 3, 9, 9] x) => (float[{batch}, 7] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)  d = Conv<group = 18, pads = [1, 1, 1, 1]>(r, w2)
        s = Add(d, r)  c = Conv<strides = [2, 2]>(s, w3, b3)  t = Tanh(c)  p = GlobalAveragePool(t)  f = Flatten(p)
        y = Gemm<transB = 1>(f, w4, b4) }}"""
    shapes = {"w1": (18, 3, 3, 3), "b1": (18,), "w2": (18, 1, 3, 3), "w3": (22, 18, 3, 3), "b3": (22,), "w4": (7, 22)}
    return parse_model(text, **{name: array / 3 for name, array in weights(**shapes, b4=(7,)).items()})


def transformer(layers=2, heads=3, head=8, hidden=50, batch=5, tokens=6):
    """With one product for queries, keys and values, as GPT-2 has."""
    width = heads * head
    layer = """
        n# = LayerNormalization(x#, gain#)  p# = MatMul(n#, wp#)  qkv# = Add(p#, bp#)
        q#, k#, v# = Split<axis = 2, num_outputs = 3>(qkv#)
        q1# = Reshape(q#, apart)  k1# = Reshape(k#, apart)  v1# = Reshape(v#, apart)
        q2# = Transpose<perm = [0, 2, 1, 3]>(q1#)  k2# = Transpose<perm = [0, 2, 3, 1]>(k1#)
        v2# = Transpose<perm = [0, 2, 1, 3]>(v1#)  s# = MatMul(q2#, k2#)  a# = Softmax(s#)  m# = MatMul(a#, v2#)
        m1# = Transpose<perm = [0, 2, 1, 3]>(m#)  m2# = Reshape(m1#, joined)  o# = MatMul(m2#, wo#)  y# = Add(x#, o#)
        l# = LayerNormalization(y#, gain#)  u# = MatMul(l#, wu#)  h# = Tanh(u#)  d# = MatMul(h#, wd#)
        e# = Add(d#, bd#)  x@ = Add(y#, e#)"""
    body = "".join(layer.replace("#", f"_{n}").replace("@", f"_{n + 1}") for n in range(layers))
    port = f"float[{batch}, {tokens}, {width}]"
    shapes = {"gain": (width,), "wp": (width, 3 * width), "bp": (3 * width,), "wo": (width, width)}
    shapes |= {"wu": (width, hidden), "wd": (hidden, width), "bd": (width,)}
    arrays = weights(**{f"{name}_{n}": shape for n in range(layers) for name, shape in shapes.items()})
    shaping = {"apart": np.array([0, 0, heads, head]), "joined": np.array([0, 0, width])}
    return parse_model(f"transformer ({port} x_0) => ({port} x_{layers}) {{ {body} }}", **arrays, **shaping)


def experts():
    text = """experts (float[13, 16] x) => (float[13, 16] y) {
        scores = MatMul(x, router)  shares = Softmax(scores)  gates, picks = TopK(shares, two)
        up = Gather(ups, picks)  down = Gather(downs, picks)
        wide = Einsum<equation = "td,tkdh->tkh">(x, up)  inner = Relu(wide)
        each = Einsum<equation = "tkh,tkhd->tkd">(inner, down)  y = Einsum<equation = "tkd,tk->td">(each, gates) }"""
    return parse_model(text, **weights(router=(16, 5), ups=(5, 16, 26), downs=(5, 26, 16)), two=np.array([2]))
