"""A worker of protocol 1, as its documentation stood at the release. It shares no code with us.

It places arrays for real. It declares more than it computes, so that it is asked about programs
too, and replies with an error to any question that protocol 1 cannot express.
"""

import base64
import json
import math
import sys

import numpy as np

BODY_OPS = {"psum", "psum_scatter", "all_gather", "axis_index", "block_add", "block_reshape"}
OPS = {*BODY_OPS, "reshard", "shard_map", "vjp", "fori_loop", "neg", "add", "dot_general", "sort"}
SHARDING = {"spec", "unreduced", "reduced", "mesh", "memory", "uneven", "reduction", "logical_ids"}
DESCRIPTION = {
    "name": "protocol-1",
    "version": "1.0",
    "platform": "cpu",
    "devices": [{"id": at, "process": 0} for at in range(8)],
    "features": ["dtype:float32", "dtype:int32", "spec:tuple", *(f"op:{op}" for op in OPS)],
    "limits": {"placement-only": "this worker places and reshards, and computes nothing"},
}


def require(holds, what):
    if not holds:
        raise ValueError(f"protocol 1 has no {what}")


def read_parameter(value):
    if isinstance(value, list):
        for each in value:
            read_parameter(each)
    elif isinstance(value, dict):
        require(list(value) in (["body"], ["sharding"], ["float"]), f"parameter {list(value)}")
        require(set(value.get("sharding", SHARDING)) == SHARDING, f"sharding {value}")
        read_steps(value.get("body", []))


def read_steps(steps):
    for step in steps:
        require(set(step) == {"op", "args", "params"} and step["op"] in OPS, f"step {step}")
        read_parameter(list(step["params"].values()))
        inner = [each["op"] for each in step["params"].get("body", {}).get("body", [])]
        if step["op"] == "shard_map":
            require(
                set(inner) <= BODY_OPS and "out_spec" in step["params"], f"shard_map of {inner}"
            )
        if step["op"] == "vjp":
            require(len(inner) == 1, f"vjp of {inner}")


def shards(array, mesh, spec):
    sizes = dict(zip(mesh["names"], mesh["sizes"], strict=True))
    for device, point in zip(mesh["devices"], np.ndindex(*mesh["sizes"]), strict=True):
        coordinate, box = dict(zip(mesh["names"], point, strict=True)), []
        for extent, axes in zip(array.shape, spec + [[]] * array.ndim, strict=False):
            tile = 0
            for axis in axes:
                tile = tile * sizes[axis] + coordinate[axis]
            length = extent // math.prod(sizes[axis] for axis in axes)
            box.append([tile * length, (tile + 1) * length])
        block = array[tuple(slice(*bounds) for bounds in box)]
        data = base64.b64encode(block.tobytes()).decode()
        buffer = {"dtype": block.dtype.name, "shape": block.shape, "data": data}
        yield {"device": device, "data": buffer, "index": box}


def run(question):
    fields = {"meshes", "inputs", "steps", "out", "jit", "config"}
    require(set(question) == fields, f"question with {set(question) - fields}")
    read_steps(question["steps"])
    if len(question["inputs"]) != 1 or any(step["op"] != "reshard" for step in question["steps"]):
        return {"type": "unsupported", "limit": "placement-only"}
    (given,) = question["inputs"]
    moves = [step["params"]["to"]["sharding"] for step in question["steps"]]
    sharding = [each for each in (given["sharding"], *moves, question["out"]) if each][-1]
    value = given["value"]
    array = np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])
    mesh = question["meshes"][sharding["mesh"]]
    return {"type": "answer", "shards": list(shards(array, mesh, sharding["spec"]))}


def reply(request):
    if request["type"] == "start" and request["protocol"] == 1:
        return {"type": "ready", "protocol": 1, "description": DESCRIPTION}
    if request["type"] != "run":
        return {"type": "unavailable", "message": f"{request['type']} is not served"}
    try:
        return run(request["question"])
    except (ValueError, LookupError, TypeError) as error:
        return {"type": "error", "message": str(error), "log": ""}


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps({**reply(request), "serial": request["serial"]}), flush=True)
