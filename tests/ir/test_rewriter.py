from mlcc.ir import Builder, DType, rewrite, verify


def chain():
    b = Builder()
    x = b.input("x", DType.FLOAT32, [4])
    root = b.call("sqrt", x)
    copy = b.map(lambda value: value, root)
    return b, root, copy


def drop_copies(rewriter, node):
    return node.inputs[0] if getattr(node.op, "is_copy", False) else None


def sharing_seen_by(reader, graph):
    seen = []

    def rule(rewriter, node):
        if rewriter.original is reader:
            seen.append(rewriter.is_shared(node.inputs[0]))
        return drop_copies(rewriter, node)

    rewrite(graph, rule)
    return seen


def test_a_rule_that_declines_leaves_the_graph_itself():
    b, _, copy = chain()
    graph = b.finish({"y": copy})
    assert rewrite(graph, lambda rewriter, node: rewriter.call("exp", node) and None) is graph


def test_unread_nodes_go_but_inputs_stay():
    b, root, copy = chain()
    b.call("exp", b.call("exp", b.input("unused", DType.FLOAT32, [1])))
    result = rewrite(b.finish({"y": copy}), drop_copies)
    verify(result)
    assert result.nodes == (b.inputs["x"], root, b.inputs["unused"])


def test_readers_move_to_the_replacement():
    b, root, copy = chain()
    first = b.call("exp", copy)
    assert sharing_seen_by(first, b.finish({"y": first})) == [False]
    assert sharing_seen_by(first, b.finish({"y": first, "z": root})) == [True]
    assert sharing_seen_by(first, b.finish({"y": first, "z": b.call("sin", copy)})) == [True]
