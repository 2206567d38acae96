"""Properties of all notations: round trips, pasted forms, and any text at all."""

import html
import json
import math
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refshard as rs

NOTATIONS = ("jax", "hlo", "hlo-mesh", "sdy", "tensorflow", "torch", "pmap")


def read(text, devices):
    """The sharding, on so many devices if the text does not say."""
    parsed = rs.parse(str(text))
    return parsed if parsed.mesh else rs.parse(str(text), str(devices))


@st.composite
def sub_axis_shardings(draw):
    """Shardy text with sub-axes, permuted devices and terms; a shape; and each device's part."""
    factors = draw(
        st.lists(st.lists(st.sampled_from([2, 3]), min_size=1, max_size=2), min_size=1, max_size=2)
    )
    rank = draw(st.integers(0, 3))
    parts = [
        (f'"a{axis}"' + f":({math.prod(sizes[:n])}){size}" * (len(sizes) > 1), size)
        for axis, sizes in enumerate(factors)
        for n, size in enumerate(sizes)
    ]
    roles = [draw(st.sampled_from([*range(rank), *range(rank), "copy", "term"])) for _ in parts]
    order = draw(st.permutations(range(len(parts))))
    groups = [[n for n in order if roles[n] == dim] for dim in range(rank)]
    groups.append([n for n, role in enumerate(roles) if role == "term"])
    count = math.prod(size for _, size in parts)
    ids = draw(st.permutations(range(count)) | st.just(list(range(count))))
    *dims, terms = ("{" + ", ".join(parts[n][0] for n in group) + "}" for group in groups)
    axes = ", ".join(f'"a{axis}"={math.prod(sizes)}' for axis, sizes in enumerate(factors))
    text = f"sdy.mesh @m = <[{axes}], device_ids={ids}>\n#sdy.sharding<@m, [{', '.join(dims)}]"
    text += f", unreduced={terms}>" if groups[-1] else ">"
    numbers = {}
    for device, digits in zip(ids, np.ndindex(*(size for _, size in parts)), strict=True):
        numbers[device] = [0] * len(groups)
        for at, group in enumerate(groups):
            for n in group:
                numbers[device][at] = numbers[device][at] * parts[n][1] + digits[n]
    return text, [math.prod(parts[n][1] for n in group) for group in groups[:-1]], numbers


@pytest.mark.rule("PARSE-6")
@settings(max_examples=100)
@given(sub_axis_shardings())
def test_sub_axes_follow_their_definition(case):
    text, tiles, numbers = case
    layout = rs.parse(text).layout(tiles)
    found = np.column_stack([layout.starts, layout.term_ids]).tolist()
    assert dict(zip(layout.device_ids.tolist(), found, strict=True)) == numbers


@pytest.mark.rule("CONVERT-1")
@settings(max_examples=100)
@given(
    sub_axis_shardings(),
    st.lists(st.sampled_from(NOTATIONS), min_size=3, max_size=3),
    st.booleans(),
)
def test_a_chain_of_conversions_keeps_the_layout(case, chain, uneven):
    """CONVERT-1: the only refusals are of terms, and of uneven cuts, where the target has none."""
    text, tiles, numbers = case
    shape = [2 * count + uneven for count in tiles]
    layout = rs.parse(text).layout(shape)
    for to in chain:
        lacks_terms = layout.reduction and to in ("tensorflow", "pmap")
        if lacks_terms or (uneven and math.prod(tiles) > 1 and to in ("jax", "tensorflow", "pmap")):
            with pytest.raises(rs.ShardingError, match=r"would be lost.*CONVERT-1"):
                rs.convert(text, to, shape=shape)
            continue
        written = rs.convert(text, to, shape=shape).text
        assert read(written, len(numbers)).layout(shape) == layout
        text = written if rs.parse(written).mesh else text


@settings(max_examples=100)
@given(sub_axis_shardings())
def test_xla_and_shardy_take_sub_axes_and_terms_as_written(case):
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jaxlib.mlir import ir

    text, tiles, numbers = case
    layout, hlo = rs.parse(text).layout(tiles), xla_client.HloSharding
    on_mesh = hlo.from_string(rs.convert(text, "hlo-mesh").text)
    tiled = hlo.from_string(rs.convert(text, "hlo").text)
    for theirs in (on_mesh, tiled):
        assert read(theirs, len(numbers)).layout(tiles) == layout, theirs
    # XLA's own translation may number the terms otherwise.
    translated = read(hlo.v3_to_v2_sharding(on_mesh), len(numbers)).layout(tiles)
    assert (translated.indices, translated.num_terms) == (layout.indices, layout.num_terms)

    declaration, attribute = rs.convert(text, "sdy").text.split("\n")
    tensor = f"tensor<{''.join(f'{n}x' for n in tiles)}f32>"
    function = f"func.func @f(%a: {tensor} {{sdy.sharding = {attribute}}}) {{ return }}"
    with mlir.make_ir_context():
        assert rs.parse(str(ir.Module.parse(f"{declaration}\n{function}"))).layout() == layout


SHAPE = (12, 24)
SAMPLES = [
    "%dot.12 = bf16[12,24]{1,0} dot(%a, %b), sharding={devices=[3,2,2]<=[2,6]T(1,"
    '0) last_tile_dim_replicate}, metadata={op_name="P(x)"}',
    "{devices=[2,6]11,10,9,8,7,6,5,4,3,2,0,1}",
    "{mesh['x'=2,'yy'=6], device_ids=([4,3]T(1,0)), [{'yy':(2)3}, {'x', ?}]}",
    'sdy.mesh @m = <["x"=2, "yy"=6]> #sdy.sharding<@m, [{"yy":(1)2}p1, {"x"}],'
    ' unreduced={"yy":(2)3}>',
    "NamedSharding(mesh=Mesh('x': 2, 'yy': 6, axis_types=(Auto, Auto)),"
    " spec=PartitionSpec(None, ('yy', 'x')), memory_kind=device)",
    "bfloat16[12@yy,24]{U:x} on AbstractMesh('x': 2, 'yy': 6)",
    "DTensor(local_tensor=tensor([[1., 2.]]), device_mesh=DeviceMesh((x=2, yy=6), 'cpu',"
    " stride=(6, 1)), placements=(_StridedShard(dim=1, sf=6), Shard(dim=1)))",
    "Spec(bf16[12, 24](P(max)S(1))) DeviceMesh('cuda', [[3, 1], [0, 12]],"
    " mesh_dim_names=('x', 'yy'))",
    "sharding_specs:unsharded,x, mesh:|x=2|0,1|0,1|/job:localhost/task:0/device:CPU:1,"
    "/job:localhost/task:0/device:CPU:10",
    "ShardingSpec((Chunked(2,3), Chunked(2)), (ShardedAxis(axis=2), ShardedAxis(axis=0),"
    " Replicated(replicas=2), ShardedAxis(axis=1)))",
    "PositionalSharding([[{TPU 0, 2} {TPU 1, 3}]], shape=(1, 2))",
]


def curly(text):
    text = re.sub(r"'([^']*)'", "\u2018\\1\u2019", text)
    return re.sub(r'"([^"]*)"', "\u201c\\1\u201d", text)


TRANSPORTS = {
    "curly quotes": curly,
    "JSON": json.dumps,
    "JSON twice": lambda text: json.dumps(json.dumps(text)),
    "JSON for a browser": lambda text: json.dumps(text).replace("<", "\\u003c"),
    "Python's repr": repr,
    "CSV": lambda text: '"' + text.replace('"', '""') + '"',
    "MLIR string": lambda text: '"' + text.replace('"', "\\22") + '"',
    "HTML": html.escape,
    "Markdown": lambda text: re.sub(r"([_\[\]<])", r"\\\1", text),
    "code fence": lambda text: f"```\n{text}\n```\n",
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "ligature": lambda text: text.replace("<=", "\u2264"),
    "colours": lambda text: text.replace("[", "\x1b[1;32m[\x1b[0m"),
    "an error": lambda text: f"ValueError: got {text}, which won't do (see above).",
    "wrapped at spaces": lambda text: text.replace(" ", "\r\n    "),
    "quoted in a mail": lambda text: "> " + text.replace(", ", ",\n> "),
    "a log of torchrun": lambda text: "[rank3]: " + text.replace(", ", ",\n[rank3]: "),
    "a log with time stamps": lambda text: "".join(
        f"2031-01-02T03:04:05.678Z E0102 03:04:05.6 77 run.cc:9] {word}\n" for word in text.split()
    ),
    "quoted in a reply": lambda text: "Hello,\n> see\n> " + text.replace(", ", ",\n> "),
    "a framed traceback": lambda text: "│ " + text.replace(", ", ",   │\n│ ") + " │",
    "curly quotes in JSON": lambda text: json.dumps(curly(text)).replace("/", "\\/"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
}


def meaning(text):
    parsed = rs.parse(text)
    return parsed.layout(SHAPE), parsed.shape, parsed.dtype


@pytest.mark.rule("PARSE-2")
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_transport_changes_nothing(transport):
    for text in SAMPLES:
        assert meaning(TRANSPORTS[transport](text)) == meaning(text), text


@pytest.mark.parametrize("text", SAMPLES)
def test_a_line_may_be_broken_anywhere(text):
    expected = meaning(text)
    for at in range(1, len(text)):
        assert meaning(f"{text[:at]}\n{text[at:]}") == expected, text[:at]


@pytest.mark.parametrize(
    "text", [text for text in SAMPLES if not text.startswith("sharding_specs")]
)
def test_text_cut_short_is_never_another_sharding(text):
    # A type may lack its braces, and TensorFlow's last number its digits, and be whole.
    expected = rs.parse(text).layout(SHAPE)
    for at in range(len(text)):
        try:
            layout = rs.parse(text[:at]).layout(SHAPE)
        except rs.ShardingError:
            continue
        assert layout == expected, text[:at]


def mutated(rng):
    text = rng.choice(SAMPLES)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text)), rng.choice(SAMPLES)
        start = rng.randrange(len(other))
        insert = rng.choice(
            [
                "",
                other[start : start + rng.randint(1, 12)],
                rng.choice("0119-,()[]{}<>'\"\\\n:=?\0²"),
                "9" * 25,
            ]
        )
        text = text[:at] + insert + text[at + rng.choice([0, 1, 1, 2, 9]) :]
    return text


def test_any_text_gives_an_answer_or_a_refusal(count=2000):
    rng, answered = random.Random(11), 0
    for _ in range(count):
        text, mesh = mutated(rng), rng.choice([None, None, "x=2,yy=6"])
        try:
            answer = rs.explain(text, mesh)
            json.dumps(answer.to_json())
            assert "\0" not in answer.text(rng.choice([30, 100]))
            rs.convert(text, rng.choice(NOTATIONS), mesh)
            answered += 1
        except rs.ShardingError:
            continue
        except Exception as error:
            error.add_note(repr((text, mesh)))
            raise
    assert count / 20 < answered < count / 2
