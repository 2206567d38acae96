"""Reading a DTensor. Standalone scripts carry a copy of `shards_of`, so it stands alone."""

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor


def shards_of(tensor: tf.Tensor) -> list[tuple[int, tuple[slice, ...], np.ndarray]]:
    """Each device's number, the slices that the layout assigns to it, and its buffer."""
    layout = dtensor.fetch_layout(tensor)
    places = layout.mesh.local_device_locations()
    shards = []
    for place, part in zip(places, dtensor.unpack(tensor), strict=True):
        tiles = [place.get(axis, 0) for axis in layout.sharding_specs]
        index = tuple(slice(t * n, (t + 1) * n) for t, n in zip(tiles, part.shape, strict=False))
        shards.append((int(part.device.rpartition(":")[2]), index, np.asarray(part.numpy())))
    return shards
