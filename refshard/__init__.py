"""The executable specification of how arrays are sharded over a device mesh."""

from refshard import sharding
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
from refshard._mesh import AbstractMesh, AxisType, Mesh, make_mesh
from refshard._placement import (
    device_put,
    make_array_from_callback,
    make_array_from_single_device_arrays,
    reshard,
)
from refshard._plan import ReshardPlan, Transfer, plan_reshard
from refshard._plan_collective import Collective
from refshard._sdy import SdyArray, SdyDim
from refshard._sharding import NamedSharding
from refshard._spec import (
    AUTO,
    UNCONSTRAINED,
    UNSPECIFIED,
    P,
    PartitionSpec,
    array_mapping_to_axis_resources,
    get_array_mapping,
)

__version__ = "0.1.0"

__all__ = [
    "AUTO",
    "UNCONSTRAINED",
    "UNSPECIFIED",
    "AbstractMesh",
    "AxisType",
    "Collective",
    "Device",
    "DuplicateSpecError",
    "HostLocal",
    "IndivisibleError",
    "Layout",
    "Mesh",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "ReshardPlan",
    "ResourceEnv",
    "SdyArray",
    "SdyDim",
    "Shard",
    "ShardedArray",
    "ShardingError",
    "Transfer",
    "array_mapping_to_axis_resources",
    "as_process",
    "device_put",
    "get_abstract_mesh",
    "get_array_mapping",
    "get_mesh",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "make_array_from_callback",
    "make_array_from_single_device_arrays",
    "make_mesh",
    "plan_reshard",
    "process_index",
    "reshard",
    "set_mesh",
    "sharding",
    "thread_resources",
    "use_abstract_mesh",
]
