"""A toy framework whose devices are keys of a dict, and the backend that adapts it."""

import numpy as np

from refshard_backends import Answer, Backend, Buffer, Description, Device, Rejected, Shard

# The framework. A sharded array is its shape and, for each device, a box and a buffer.


class ToyError(ValueError):
    pass


def distribute(array, mesh, spec):
    if None in mesh.names or len(set(mesh.names)) != len(mesh.sizes):
        raise ToyError("each axis of a mesh needs a name of its own")
    used = [axis for axes in spec for axis in axes]
    if len(spec) > array.ndim or len(used) != len(set(used) & set(mesh.names)):
        raise ToyError(f"{spec} does not suit {array.ndim} dimensions on {mesh.names}")
    spec = [*spec, *[()] * (array.ndim - len(spec))]
    if any(extent % mesh.ways(axes) for extent, axes in zip(array.shape, spec, strict=True)):
        raise ToyError(f"{spec} does not divide {array.shape}")

    pieces = {}
    for device, coordinates in zip(mesh.devices, np.ndindex(*mesh.sizes), strict=True):
        box = []
        for extent, axes in zip(array.shape, spec, strict=True):
            start = 0
            for axis in axes:  # each cuts the piece that the one before it left
                extent //= mesh.shape[axis]
                start += extent * coordinates[mesh.names.index(axis)]
            box.append((start, start + extent))
        pieces[device] = tuple(box), array[slices(box)].copy()
    return array.shape, pieces


def collect(sharded):
    shape, pieces = sharded
    array = np.empty(shape, next(iter(pieces.values()))[1].dtype)
    for box, buffer in pieces.values():
        array[slices(box)] = buffer
    return array


def slices(box):
    return (*(slice(start, stop) for start, stop in box), ...)


# The adapter.

DTYPES = ("bool", "int32", "int64", "float32", "float64")


class ToyBackend(Backend):
    def describe(self):
        features = {"op:reshard", "spec:tuple", "meshes:several", "uneven:reject"}
        return Description(
            name="toy",
            version="1.0",
            platform="cpu",
            devices=tuple(Device(number) for number in range(self.options.devices or 8)),
            features=frozenset(features | {f"dtype:{name}" for name in DTYPES}),
        )

    def run(self, question):
        def place(value, sharding):
            array = collect(value) if isinstance(value, tuple) else value
            if sharding is None:
                return value
            return distribute(array, question.meshes[sharding.mesh], sharding.spec)

        try:
            values = [place(each.value.numpy(), each.sharding) for each in question.inputs]
            for step in question.steps:  # each is a reshard: no other op is declared
                values.append(place(values[step.args[0]], step.params["to"]))
            _, pieces = place(values[-1], question.out)
        except ToyError as error:
            raise Rejected(str(error)) from None
        return Answer([Shard(at, Buffer.of(buffer), box) for at, (box, buffer) in pieces.items()])
