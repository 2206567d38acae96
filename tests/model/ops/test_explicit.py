import pytest

import refshard as rs
from refshard import P

MESH = rs.make_mesh((2, 4), ("x", "y"))
MATMUL = {"dimension_numbers": (((1,), (0,)), ((), ()))}
SQUARE = (8, 8)


def sharding_of(op, operands, params, mesh=MESH):
    shapes, specs = zip(*operands, strict=True)
    return rs.explicit_sharding(op, shapes, [rs.NamedSharding(mesh, s) for s in specs], **params)


def first(limit):
    return {"start_indices": (0,), "limit_indices": (limit,), "strides": (1,)}


@pytest.mark.parametrize(
    ("op", "operands", "params", "right"),
    [
        ("add", [(SQUARE, P("x")), ((8,), P("y"))], {}, P("x", "y")),
        ("add", [(SQUARE, P("x")), (SQUARE, P("y"))], {}, "EXPL-1"),
        ("add", [(SQUARE, P("x")), (SQUARE, P(None, "x"))], {}, "EXPL-1"),
        ("transpose", [(SQUARE, P("x"))], {"permutation": (1, 0)}, P(None, "x")),
        ("concatenate", [((8,), P("x")), ((2,), P("x"))], {"dimension": 0}, P("x")),
        ("concatenate", [((8,), P("x")), ((8,), P())], {"dimension": 0}, "EXPL-3"),
        ("slice", [((8,), P("y"))], first(4), P("y")),
        ("slice", [((8,), P("y"))], first(6), "EXPL-4"),
        ("slice", [((8,), P("y"))], first(1), "EXPL-9"),
        ("reduce_sum", [(SQUARE, P("x", "y"))], {"axes": (0,)}, P("y")),
        ("cumsum", [(SQUARE, P("x"))], {"axis": 1, "reverse": False}, P("x", None)),
        ("cumsum", [(SQUARE, P("x"))], {"axis": 0, "reverse": False}, "EXPL-9"),
        ("reshape", [(SQUARE, P("x"))], {"new_sizes": (64,)}, P("x")),
        ("reshape", [(SQUARE, P("x", "y"))], {"new_sizes": (8, 1, 4, 2)}, P("x", None, "y", None)),
        ("reshape", [((8,), P(("x", "y")))], {"new_sizes": (2, 4)}, P("x", "y")),
        ("reshape", [((8,), P("y"))], {"new_sizes": (2, 4)}, "EXPL-6"),
        ("reshape", [(SQUARE, P("x"))], {"new_sizes": (4, 16)}, "EXPL-6"),
        ("reshape", [(SQUARE, P("x", "y"))], {"new_sizes": (64,)}, "EXPL-9"),
        ("dot_general", [(SQUARE, P("x")), (SQUARE, P(None, "y"))], MATMUL, P("x", "y")),
        ("dot_general", [(SQUARE, P("x", "y")), (SQUARE, P())], MATMUL, P("x", None)),
        ("dot_general", [(SQUARE, P(None, "y")), (SQUARE, P("y"))], MATMUL, "EXPL-7"),
        ("take", [(SQUARE, P("x")), ((3,), P())], {"axis": 0}, "EXPL-8"),
        ("take", [(SQUARE, P(None, "y")), ((3,), P())], {"axis": 0}, P(None, "y")),
        ("neg", [((8,), P(unreduced={"x"}))], {}, "EXPL-9"),
        ("neg", [((7,), P("x"))], {}, "LAYOUT-5"),
    ],
)
def test_an_op_gives_the_sharding_or_the_refusal(op, operands, params, right):
    if isinstance(right, P):
        assert sharding_of(op, operands, params) == rs.NamedSharding(MESH, right)
        return
    with pytest.raises(rs.ShardingError) as refusal:
        sharding_of(op, operands, params)
    assert refusal.value.rule == right


def test_auto_axes_are_no_part_of_a_type():
    mesh = MESH.update_axis_types({"y": rs.AxisType.Auto})
    operands = [((8,), P(("x", "y"))), ((8,), P("x"))]
    assert sharding_of("add", operands, {}, mesh).spec == P("x")


def test_operands_lie_on_one_mesh():
    shardings = [rs.NamedSharding(mesh, P()) for mesh in (MESH, rs.make_mesh((8,), "x"))]
    with pytest.raises(rs.ShardingError, match="EXPL-10"):
        rs.explicit_sharding("add", [(8,), (8,)], shardings)


def test_shapes_may_be_larger_than_any_array():
    rows = rs.NamedSharding(rs.make_mesh((2,), ("x",)), rs.P("x", None))
    assert rs.explicit_sharding("add", [(2**62, 2**62)] * 2, [rows] * 2) == rows
