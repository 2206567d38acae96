"""The executable specification of how arrays are sharded over a device mesh."""

from refshard import config, debug, experimental, lax, nn, replica, sharding, tree, tree_util
from refshard import numpy as numpy  # those with `as` stay out of `import *`: they hide others
from refshard import random as random
from refshard import typing as typing
from refshard._core import hooks as _hooks
from refshard._core.array import Shard, ShardedArray
from refshard._core.aval import ShapeDtypeStruct, typeof
from refshard._core.context import (
    ResourceEnv,
    empty_abstract_mesh,
    get_abstract_mesh,
    get_concrete_mesh,
    get_mesh,
    set_mesh,
    thread_resources,
    use_abstract_mesh,
)
from refshard._core.device import Device, as_process, process_index
from refshard._core.errors import DuplicateSpecError, IndivisibleError, ShardingError
from refshard._core.foreign import from_jax as _from_jax
from refshard._core.host_local import (
    HostLocal,
    global_array_to_host_local_array,
    host_local_array_to_global_array,
    make_array_from_process_local_data,
)
from refshard._core.host_view import HostView as Array
from refshard._core.layout import Layout
from refshard._core.machine import (
    default_backend,
    device_count,
    devices,
    local_device_count,
    local_devices,
    process_count,
    process_indices,
)
from refshard._core.mesh import AbstractMesh, AxisType, Mesh, make_mesh
from refshard._core.placement import (
    device_get,
    device_put,
    make_array_from_callback,
    make_array_from_single_device_arrays,
    reshard,
)
from refshard._core.sdy import SdyArray, SdyDim
from refshard._core.sharding import NamedSharding, SingleDeviceSharding
from refshard._core.spec import (
    AUTO,
    UNCONSTRAINED,
    UNSPECIFIED,
    P,
    PartitionSpec,
    array_mapping_to_axis_resources,
    flatten_spec,
    get_array_mapping,
)
from refshard._notation.find import parse, parse_mesh
from refshard._notation.hlo import parse_replica_groups
from refshard._notation.hlo_calls import Bounds
from refshard._notation.objects import sharding_of as _sharding_of
from refshard._notation.parsed import ParsedSharding, ShardingList
from refshard._notation.values import parse_dtype, parse_shape
from refshard._ops.apply import apply_op, explicit_sharding
from refshard._oracle.convert import Conversion, convert
from refshard._oracle.convert import sharding_spec_from_hlo as _sharding_spec_from_hlo
from refshard._oracle.explain import Explanation, explain
from refshard._oracle.explain import picture_in_notebook as _picture_in_notebook
from refshard._oracle.explain_reshard import ReshardExplanation, explain_reshard
from refshard._oracle.listing import Listing
from refshard._oracle.picture import layout_svg
from refshard._oracle.rematerializations import RematerializationLog, rank_rematerializations
from refshard._oracle.traffic import ModuleCollective, ModuleTraffic, module_traffic
from refshard._oracle.traffic_checks import BudgetCheck, TrafficComparison, check_budget
from refshard._oracle.whole.memory import MemoryReport, explain_memory
from refshard._oracle.whole.move import ModelMove, explain_move
from refshard._per_device.lockstep import DisagreementError
from refshard._per_device.pmap import PmapFunction, PmapLowering, pmap
from refshard._per_device.shard_map import shard_map
from refshard._per_device.sharded_device_array import (
    ShardedDeviceArray,
    ShardedDeviceArrayBase,
    device_put_replicated,
    device_put_sharded,
)
from refshard._per_device.sharding_spec import (
    Chunked,
    NoSharding,
    Replicated,
    ShardedAxis,
    ShardingSpec,
    Unstacked,
    spec_to_indices,
)
from refshard._per_device.smap import smap
from refshard._per_device.trace import CollectiveRecord, CollectiveTrace, trace_collectives
from refshard._plan.collective import Collective
from refshard._plan.plan import ReshardPlan, Transfer, plan_reshard
from refshard._programs.hints import (
    checkpoint,
    clear_caches,
    disable_jit,
    effects_barrier,
    named_scope,
    remat,
)
from refshard._programs.jit import block_until_ready, eval_shape, jit
from refshard._programs.results import sharded_result as _sharded_result
from refshard._programs.vmap import vmap

_hooks.from_jax = _from_jax
_hooks.picture_in_notebook = _picture_in_notebook
_hooks.sharded_result = _sharded_result
_hooks.sharding_of = _sharding_of
_hooks.sharding_spec_from_hlo = _sharding_spec_from_hlo

__version__ = "0.1.0"

__all__ = [
    "AUTO",
    "UNCONSTRAINED",
    "UNSPECIFIED",
    "AbstractMesh",
    "Array",
    "AxisType",
    "Bounds",
    "BudgetCheck",
    "Chunked",
    "Collective",
    "CollectiveRecord",
    "CollectiveTrace",
    "Conversion",
    "Device",
    "DisagreementError",
    "DuplicateSpecError",
    "Explanation",
    "HostLocal",
    "IndivisibleError",
    "Layout",
    "Listing",
    "MemoryReport",
    "Mesh",
    "ModelMove",
    "ModuleCollective",
    "ModuleTraffic",
    "NamedSharding",
    "NoSharding",
    "P",
    "ParsedSharding",
    "PartitionSpec",
    "PmapFunction",
    "PmapLowering",
    "RematerializationLog",
    "Replicated",
    "ReshardExplanation",
    "ReshardPlan",
    "ResourceEnv",
    "SdyArray",
    "SdyDim",
    "ShapeDtypeStruct",
    "Shard",
    "ShardedArray",
    "ShardedAxis",
    "ShardedDeviceArray",
    "ShardedDeviceArrayBase",
    "ShardingError",
    "ShardingList",
    "ShardingSpec",
    "SingleDeviceSharding",
    "TrafficComparison",
    "Transfer",
    "Unstacked",
    "apply_op",
    "array_mapping_to_axis_resources",
    "as_process",
    "block_until_ready",
    "check_budget",
    "checkpoint",
    "clear_caches",
    "config",
    "convert",
    "debug",
    "default_backend",
    "device_count",
    "device_get",
    "device_put",
    "device_put_replicated",
    "device_put_sharded",
    "devices",
    "disable_jit",
    "effects_barrier",
    "empty_abstract_mesh",
    "eval_shape",
    "experimental",
    "explain",
    "explain_memory",
    "explain_move",
    "explain_reshard",
    "explicit_sharding",
    "flatten_spec",
    "get_abstract_mesh",
    "get_array_mapping",
    "get_concrete_mesh",
    "get_mesh",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "jit",
    "lax",
    "layout_svg",
    "local_device_count",
    "local_devices",
    "make_array_from_callback",
    "make_array_from_process_local_data",
    "make_array_from_single_device_arrays",
    "make_mesh",
    "module_traffic",
    "named_scope",
    "nn",
    "parse",
    "parse_dtype",
    "parse_mesh",
    "parse_replica_groups",
    "parse_shape",
    "plan_reshard",
    "pmap",
    "process_count",
    "process_index",
    "process_indices",
    "rank_rematerializations",
    "remat",
    "replica",
    "reshard",
    "set_mesh",
    "shard_map",
    "sharding",
    "smap",
    "spec_to_indices",
    "thread_resources",
    "trace_collectives",
    "tree",
    "tree_util",
    "typeof",
    "use_abstract_mesh",
    "vmap",
]
