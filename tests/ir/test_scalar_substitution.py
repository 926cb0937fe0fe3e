from mlcc.ir import DType
from mlcc.ir import scalar as sc


def test_an_argument_is_substituted_once_though_its_reader_folds_away():
    flag, x, y = sc.argument(0, DType.BOOL), sc.argument(1, DType.FLOAT32), sc.argument(2, DType.FLOAT32)
    first = sc.argument(0, DType.FLOAT32)
    assert sc.apply(sc.where(flag, x, y), [sc.literal(False, DType.BOOL), x, first]) is first
