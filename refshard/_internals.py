"""The suite's only door to what is private in the model. None of it is promised to users."""

from refshard._core.array import buffers_of, check_replicas, terms_of, value_of
from refshard._core.dtype_names import itemsize
from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.frozen import read_only
from refshard._core.host_local import HostLocal
from refshard._core.layout import Layout, Uneven
from refshard._core.placement import as_sharding
from refshard._core.reduction import combine, filler
from refshard._core.sharding import MEMORY_KINDS
from refshard._notation.find import parse, parse_mesh
from refshard._notation.hlo_calls import CallGraph
from refshard._notation.hlo_collectives import Exchanges
from refshard._notation.hlo_module import HloModule, is_module
from refshard._notation.objects import children_of, is_array, unboxed
from refshard._notation.parsed import ParsedSharding
from refshard._notation.transport import MAX_TEXT, decoded
from refshard._notation.values import parse_dtype, parse_shape
from refshard._ops import OPS, Op
from refshard._ops.apply import explicit_ruling, type_of
from refshard._ops.contractions import dot_as_einsum
from refshard._ops.explicit import UNSETTLED, Axes, Ruling, Type
from refshard._ops.indexing import Windows, given_starts
from refshard._ops.linalg import hermitian_part
from refshard._ops.op import ArrayType
from refshard._ops.shaping import dilated
from refshard._ops.variadic import MONOIDS
from refshard._ops.windows import (
    Slide,
    conv_slides,
    pool_extremes,
    pool_slides,
    window_slides,
)
from refshard._oracle.rematerializations import count_warnings
from refshard._oracle.whole.sources import is_checkpoint
from refshard._per_device import collectives
from refshard._per_device.collective_types import collective_type
from refshard._per_device.collectives import KERNELS, REDUCTIONS, CollectiveCall, Grid
from refshard._per_device.shard_map import Region

__all__ = [
    "KERNELS",
    "MAX_TEXT",
    "MEMORY_KINDS",
    "MONOIDS",
    "OPS",
    "REDUCTIONS",
    "UNSETTLED",
    "Array",
    "ArrayType",
    "Axes",
    "CallGraph",
    "CollectiveCall",
    "Exchanges",
    "Grid",
    "HloModule",
    "HostLocal",
    "Layout",
    "Op",
    "ParsedSharding",
    "Region",
    "Ruling",
    "Slide",
    "Type",
    "Uneven",
    "Windows",
    "as_sharding",
    "buffers_of",
    "check_replicas",
    "children_of",
    "collective_type",
    "collectives",
    "combine",
    "conv_slides",
    "count_warnings",
    "decoded",
    "dilated",
    "dot_as_einsum",
    "explicit_ruling",
    "filler",
    "given_starts",
    "hermitian_part",
    "is_array",
    "is_checkpoint",
    "is_module",
    "itemsize",
    "kind_of",
    "parse",
    "parse_dtype",
    "parse_mesh",
    "parse_shape",
    "pool_extremes",
    "pool_slides",
    "read_only",
    "terms_of",
    "type_of",
    "unboxed",
    "value_of",
    "widened",
    "window_slides",
]
