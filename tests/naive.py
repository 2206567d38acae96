"""The specification a second time: one device and one element at a time, sharing no code.

Everything is in plain Python values. A mesh is a dict of axis sizes, and a spec is a tuple of
axis names for each dimension.
"""

import itertools
import math
from typing import NamedTuple


class Holding(NamedTuple):
    """What one device holds: a range of each dimension, of one term."""

    ranges: tuple
    term: int
    replica_id: int

    @property
    def elements(self):
        return list(itertools.product(*self.ranges))


def number(coordinates, axes, mesh):
    """The rank of a device's coordinates on ``axes`` among all of them, first axis slowest."""
    every = itertools.product(*(range(mesh[axis]) for axis in axes))
    return list(every).index(tuple(coordinates[axis] for axis in axes))


def deal(items, ways):
    """Fills ``ways`` hands one after another, each with room for an equal share rounded up."""
    room = math.ceil(len(items) / ways)
    hands = [[] for _ in range(ways)]
    for item in items:
        next(hand for hand in hands if len(hand) < room).append(item)
    return hands


def held_range(extent, axes, coordinates, mesh, uneven):
    ways = math.prod(mesh[axis] for axis in axes)
    if uneven == "reject" and extent % ways:
        raise ValueError("uneven")
    if uneven == "nested":
        steps = [(mesh[axis], coordinates[axis]) for axis in axes]
    else:
        steps = [(ways, number(coordinates, axes, mesh))]
    start, mine = 0, list(range(extent))
    for count, hand in steps:
        hands = deal(mine, count)
        start, mine = start + sum(map(len, hands[:hand])), hands[hand]
    return range(start, start + len(mine))


def holdings(shape, mesh, spec, uneven="reject", unreduced=(), logical_ids=None):
    """What each device holds, in mesh order."""
    spec = [*spec, *[()] * (len(shape) - len(spec))]
    blocks = []
    for values in itertools.product(*map(range, mesh.values())):
        at = dict(zip(mesh, values, strict=True))
        dims = zip(shape, spec, strict=True)
        ranges = tuple(held_range(extent, axes, at, mesh, uneven) for extent, axes in dims)
        blocks.append((ranges, number(at, [axis for axis in mesh if axis in unreduced], mesh)))
    if logical_ids is not None:
        blocks = [blocks[list(logical_ids).index(position)] for position in range(len(blocks))]
    # Empty ranges are all equal in Python, but empty boxes at different places are not.
    keys = [([(r.start, r.stop) for r in ranges], term) for ranges, term in blocks]
    return [Holding(*block, keys[:row].count(keys[row])) for row, block in enumerate(blocks)]


def held_elements(layout):
    """For each device of a Layout, the set of (term, element) that it holds."""
    rows = zip(layout.device_ids, layout.starts, layout.stops, layout.term_ids, strict=True)
    return {
        int(device): {(int(term), at) for at in itertools.product(*map(range, start, stop))}
        for device, start, stop, term in rows
    }


def missing_elements(source, target):
    """What each device of a plain target lacks: every source term of each of its elements."""
    have = held_elements(source)
    terms = set(source.term_ids.tolist())
    return {
        device: {(term, at) for _, at in wanted for term in terms} - have.get(device, set())
        for device, wanted in held_elements(target).items()
    }
