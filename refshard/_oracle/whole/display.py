"""A memory report as text, and as a picture."""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from refshard._core.errors import counted
from refshard._core.mesh import AnyMesh
from refshard._notation.axes import mesh_text
from refshard._oracle.picture import printable
from refshard._oracle.report import labelled, size_text, table, type_text
from refshard._oracle.whole.fitting import Search
from refshard._oracle.whole.placing import Placed, Problem, bytes_by_role, sharding_text

NO_SHARDINGS = "The model records no shardings; give rules, as in --rules rules.yaml."

_NUMBER = re.compile(r"(?:(?<=[._])|^)[0-9]+(?=\.|$)")
# Replicas are remarked on if they take this share of a device's bytes, and a KiB at least.
_WASTEFUL = 0.01
_BAR = 10  # characters
_MOST_LISTED = 8
_HEADINGS = {
    "rank": "Wrong rank",
    "indivisible": "Uneven",
    "no-rule": "No rule",
    "unused-rule": "Unused rule",
}


class Group(NamedTuple):
    """Tensors that differ only in the numbers in their names, with their training state.

    If they were split along the axes ``replicated_over`` too, a device would be ``spared`` so much.
    """

    name: str
    example: Placed
    members: int
    bytes_per_device: int
    replicated_over: list[Any]
    spared: int


class Overview(NamedTuple):
    mesh: AnyMesh
    tensors: Sequence[Placed]
    groups: Sequence[Group]
    bytes_by_device: Mapping[int, int]
    memory: int | None
    meshes: Search | None
    problems: Sequence[Problem]
    notes: Sequence[str]


def shared_name(names: Sequence[str]) -> str:
    """One name for tensors that `starred` makes alike."""
    return names[0] if len(names) == 1 else starred(names[0])


def starred(name: str) -> str:
    return _NUMBER.sub("*", name)


def groups_of(
    tensors: Iterable[Placed], savings: Mapping[Placed, tuple[int, list[Any]]], fullest: int
) -> list[Group]:
    """Those that are wrongly replicated first; otherwise the largest first."""
    alike = defaultdict(list)
    for each in tensors:
        name = each.tensor.name if each.role == "model" else each.tensor.name.partition(".")[2]
        alike[
            starred(name), each.tensor.shape, id(each.sharding.mesh), each.sharding._roles
        ].append(each)
    groups = []
    for members in alike.values():
        names = [each.tensor.name for each in members if each.role == "model"]
        spared = sum(savings[each][0] for each in members if each in savings)
        wasteful = spared > max(_WASTEFUL * fullest, 1024)
        axes = savings[members[0]][1] if wasteful else []
        held = sum(each.bytes_per_device for each in members)
        groups.append(Group(shared_name(names), members[0], len(names), held, axes, spared))
    return sorted(groups, key=lambda each: (not each.replicated_over, -each.bytes_per_device))


def _headline(overview: Overview) -> str:
    most, least = max(overview.bytes_by_device.values()), min(overview.bytes_by_device.values())
    text = f"{size_text(most)} on each device"
    if size_text(least) != size_text(most):
        text = f"{size_text(most)} on the fullest device, {size_text(least)} on the emptiest"
    if (memory := overview.memory) is None:
        return text
    if most > memory:
        return f"{text}: {size_text(most - memory)} more than {size_text(memory)}"
    return f"{text}: it fits in {size_text(memory)}, and leaves {size_text(memory - most)}"


def _summary_rows(overview: Overview) -> list[tuple[str, str]]:
    own = [each.tensor for each in overview.tensors if each.role == "model"]
    size = size_text(sum(each.nbytes for each in own))
    rows = [
        ("Memory", _headline(overview)),
        ("Mesh", f"{mesh_text(overview.mesh)}: {counted(overview.mesh.size, 'device')}"),
        ("Model", f"{counted(len(own), 'tensor')}, {size} in all"),
    ]
    by_role = bytes_by_role(overview.tensors)
    if len(by_role) > 1:
        rows.append(
            ("Of which", ", ".join(f"{role} {size_text(n)}" for role, n in by_role.items()))
        )
    return rows


def _search_rows(found: Search) -> list[tuple[str, str]]:
    lines = [
        f"{len(found.fitting):,} fit, of those with {counted(found.devices, 'device')}; "
        f"{found.too_full:,} hold too much, and {found.indivisible:,} do not divide some tensor"
    ]
    for shape, held in found.fitting[: 2 * _MOST_LISTED]:
        lines.append(f"{','.join(f'{k}={n}' for k, n in shape.items())}: {size_text(held)}")
    if len(found.fitting) > 2 * _MOST_LISTED:
        lines.append("... (--json lists them all)")
    return [("Meshes", line) for line in lines]


def _finding_rows(overview: Overview) -> list[tuple[str, str]]:
    rows = [
        (
            "Replicated",
            f"{each.name} is copied along {', '.join(map(str, each.replicated_over))}; splitting "
            f"it there would spare each device {size_text(each.spared)}",
        )
        for each in overview.groups[:_MOST_LISTED]
        if each.replicated_over
    ]
    for kind, heading in _HEADINGS.items():
        alike = defaultdict(list)
        for problem in overview.problems:
            if problem.kind == kind:
                alike[starred(problem.subject), problem.message].append(problem.subject)
        lines = [f"{shared_name(names)}: {message}" for (_, message), names in alike.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED:,} more (--json lists them)"]
        rows += [(heading, line) for line in lines]
    return rows


def _label(group: Group) -> str:
    return group.name if group.members == 1 else f"{group.name} (x{group.members})"


def _tensor_table(groups: Sequence[Group], top: int, unicode: bool) -> list[list[str]]:
    total = max(sum(each.bytes_per_device for each in groups), 1)
    full, wasted = ("█", "░") if unicode else ("#", "-")
    rows = [["A device", "Share", "Type", "Sharding", "Tensors"]]
    for group in groups[:top]:
        length = round(_BAR * group.bytes_per_device / total)
        spared = round(_BAR * group.spared / total) if group.replicated_over else 0
        tensor, held = group.example.tensor, size_text(group.bytes_per_device)
        share = f"{group.bytes_per_device / total:.0%} {full * (length - spared)}{wasted * spared}"
        kind = type_text(tensor.dtype.replace("float", "f"), tensor.shape)
        rows.append(
            [
                held,
                share,
                kind,
                sharding_text(group.example.sharding).replace(", ", ","),
                _label(group),
            ]
        )
    if rest := groups[top:]:
        left = sum(each.bytes_per_device for each in rest)
        others = f"{sum(each.members for each in rest):,} more"
        rows.append([size_text(left), f"{left / total:.0%}", "", "", others])
    return rows


def as_text(overview: Overview, width: int, colour: bool, unicode: bool, top: int) -> str:
    above = _summary_rows(overview) + (_search_rows(overview.meshes) if overview.meshes else [])
    below = [("Note", note) for note in overview.notes]
    if NO_SHARDINGS not in overview.notes:  # which says all that the findings would
        below = _finding_rows(overview) + below
    tensors = table(_tensor_table(overview.groups, max(top, 0), unicode), width, colour)
    return "\n\n".join([labelled(above, width, colour), tensors, labelled(below, width, colour)])


def as_svg(overview: Overview) -> str:
    groups, rest = overview.groups[: 2 * _MOST_LISTED], overview.groups[2 * _MOST_LISTED :]
    longest = max(max(each.bytes_per_device for each in groups), 1)
    left, span, pitch = 400, 360, 24
    height = 96 + pitch * (len(groups) + (1 if rest else 0))

    def text(x: float, y: int, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(printable(words))}</text>'

    def bar(x: float, y: int, length: float, fill: str) -> str:
        return f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="16" fill="{fill}"/>'

    marks = [text(12, 24, _headline(overview), 'font-size="15" font-weight="bold"')]
    marks.append(text(12, 44, f"Mesh {mesh_text(overview.mesh)}", 'fill="#57606a"'))
    for row, group in enumerate(groups):
        y, length = 56 + pitch * row, span * group.bytes_per_device / longest
        spared = span * group.spared / longest if group.replicated_over else 0
        label = _label(group)
        marks += [
            text(
                left - 8,
                y + 13,
                label if len(label) < 58 else f"...{label[-55:]}",
                'text-anchor="end"',
            ),
            bar(left, y, length - spared, "#4c78a8"),
            bar(left + length - spared, y, spared, "#f58518"),
            text(left + length + 6, y + 13, size_text(group.bytes_per_device)),
        ]
    if rest:
        y, others = 56 + pitch * len(groups) + 13, f"{sum(each.members for each in rest):,} more"
        marks.append(text(left - 8, y, others, 'text-anchor="end"'))
        marks.append(text(left, y, size_text(sum(each.bytes_per_device for each in rest))))
    legend = "Orange: copies that splitting along the other tensors' axes would spare. "
    legend = legend if groups[0].replicated_over else ""
    marks.append(text(12, height - 16, legend + overview.notes[-1], 'fill="#57606a"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" '
        f'viewBox="0 0 860 {height}" font-family="sans-serif" font-size="12" fill="#1f2328">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(marks)}</svg>'
    )
