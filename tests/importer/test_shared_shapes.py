import onnx.parser

from mlcc.importer import import_model
from mlcc.options import DimensionRange, Options

MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
heads (float[seq, 12] q, float[seq, 4] k) => (float[seq, 6, 2] query, float[seq, 2, 2] key) {
    length = Shape<end = 1>(q)
    rest = Constant<value_ints = [-1, 2]>()
    shape = Concat<axis = 0>(length, rest)
    query = Reshape<allowzero = 1>(q, shape)
    key = Reshape<allowzero = 1>(k, shape)
}
"""


def test_each_reshape_fills_in_a_shared_shape_for_itself():
    graph = import_model(onnx.parser.parse_model(MODEL), Options(dims={"seq": DimensionRange(1, 3, 8)})).graph
    assert [node.shape[1:] for node in graph.outputs.values()] == [(6, 2), (2, 2)]
