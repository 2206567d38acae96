"""The executable specification of how arrays are sharded over a device mesh."""

from refshard import lax, sharding
from refshard._array import Shard, ShardedArray
from refshard._context import (
    ResourceEnv,
    get_abstract_mesh,
    get_mesh,
    set_mesh,
    thread_resources,
    use_abstract_mesh,
)
from refshard._device import Device, as_process, process_index
from refshard._errors import DuplicateSpecError, IndivisibleError, ShardingError
from refshard._host_local import (
    HostLocal,
    global_array_to_host_local_array,
    host_local_array_to_global_array,
)
from refshard._layout import Layout
from refshard._lockstep import DisagreementError
from refshard._mesh import AbstractMesh, AxisType, Mesh, make_mesh
from refshard._operations import apply_op, explicit_sharding
from refshard._placement import (
    device_put,
    make_array_from_callback,
    make_array_from_single_device_arrays,
    reshard,
)
from refshard._plan import ReshardPlan, Transfer, plan_reshard
from refshard._plan_collective import Collective
from refshard._pmap import PmapFunction, PmapLowering, pmap
from refshard._sdy import SdyArray, SdyDim
from refshard._shard_map import shard_map
from refshard._sharded_device_array import (
    ShardedDeviceArray,
    device_put_replicated,
    device_put_sharded,
)
from refshard._sharding import NamedSharding
from refshard._sharding_spec import (
    Chunked,
    NoSharding,
    Replicated,
    ShardedAxis,
    ShardingSpec,
    Unstacked,
    spec_to_indices,
)
from refshard._spec import (
    AUTO,
    UNCONSTRAINED,
    UNSPECIFIED,
    P,
    PartitionSpec,
    array_mapping_to_axis_resources,
    get_array_mapping,
)
from refshard._trace import CollectiveRecord, CollectiveTrace, trace_collectives

__version__ = "0.1.0"

__all__ = [
    "AUTO",
    "UNCONSTRAINED",
    "UNSPECIFIED",
    "AbstractMesh",
    "AxisType",
    "Chunked",
    "Collective",
    "CollectiveRecord",
    "CollectiveTrace",
    "Device",
    "DisagreementError",
    "DuplicateSpecError",
    "HostLocal",
    "IndivisibleError",
    "Layout",
    "Mesh",
    "NamedSharding",
    "NoSharding",
    "P",
    "PartitionSpec",
    "PmapFunction",
    "PmapLowering",
    "Replicated",
    "ReshardPlan",
    "ResourceEnv",
    "SdyArray",
    "SdyDim",
    "Shard",
    "ShardedArray",
    "ShardedAxis",
    "ShardedDeviceArray",
    "ShardingError",
    "ShardingSpec",
    "Transfer",
    "Unstacked",
    "apply_op",
    "array_mapping_to_axis_resources",
    "as_process",
    "device_put",
    "device_put_replicated",
    "device_put_sharded",
    "explicit_sharding",
    "get_abstract_mesh",
    "get_array_mapping",
    "get_mesh",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "lax",
    "make_array_from_callback",
    "make_array_from_single_device_arrays",
    "make_mesh",
    "plan_reshard",
    "pmap",
    "process_index",
    "reshard",
    "set_mesh",
    "shard_map",
    "sharding",
    "spec_to_indices",
    "thread_resources",
    "trace_collectives",
    "use_abstract_mesh",
]
