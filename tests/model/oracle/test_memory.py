"""`memory` and a model's `plan`, against what JAX, Flax, Orbax and safetensors really do."""

import json
import random
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import refshard as rs
from command import refshard
from refshard._oracle.whole.rules import LogicalRule, mesh_spec

MESH = Mesh(np.array(jax.devices())[[3, 1, 0, 2, 7, 5, 6, 4]].reshape(4, 2), ("fsdp", "tp"))
LOGICAL = [("embed", "fsdp"), ("mlp", "tp"), ("heads", "tp"), ("vocab", "tp"), ("layers", None)]
RULES = [["mlp\\.up", "P('tp', 'fsdp')"], [".*", "P()"]]
WEIGHTS = {
    "layers.0.mlp.up.weight": np.zeros((64, 16), np.float32),
    "layers.1.mlp.up.weight": np.zeros((64, 16), np.float32),
    "embed.weight": np.zeros((100, 16), np.float16),
    "norm.weight": np.zeros(16, np.float32),
}
HELD = 2 * 64 * 16 * 4 // 8 + 100 * 16 * 2 + 16 * 4


def dense(features, *names):
    init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)
    return nn.Dense(features, use_bias=False, kernel_init=init)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        q, k, v = jnp.split(dense(48, "embed", "heads")(nn.RMSNorm()(x)), 3, -1)
        x += dense(16, "heads", "embed")(nn.softmax(q @ k.swapaxes(1, 2)) @ v)
        return x + dense(16, "mlp", "embed")(nn.gelu(dense(64, "embed", "mlp")(x))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        init = nn.with_logical_partitioning(nn.initializers.normal(), ("vocab", "embed"))
        embed = nn.Embed(32, 16, embedding_init=init)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        layers = nn.scan(Block, metadata_params={nn.PARTITION_NAME: "layers"}, **options)
        return embed.attend(layers()(embed(tokens), None)[0])


def really_held(tree):
    held = Counter()
    for array in jax.tree.leaves(tree):
        for shard in array.addressable_shards:
            held[shard.device.id] += shard.data.nbytes
    return dict(held)


@pytest.fixture(scope="module")
def trained():
    """A model's boxed outline, the lowered step, and the state that one real step leaves."""
    model, optimizer, tokens = Transformer(), optax.adam(1e-3), np.zeros((4, 8), np.int32)
    boxed = jax.eval_shape(model.init, jax.random.key(0), tokens)
    outline = {"params": boxed, "opt_state": jax.eval_shape(optimizer.init, boxed)}
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(outline), MESH, LOGICAL)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), nn.unbox(outline))

    def step(state):
        gradients = jax.grad(lambda params: model.apply(params, tokens).sum())(state["params"])
        updates, opt_state = optimizer.update(gradients, state["opt_state"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}

    state = jax.device_put(zeros, shardings)
    lowered = jax.jit(step, out_shardings=shardings).lower(state)
    return outline, lowered, lowered.compile()(state)


@pytest.mark.rule("MODEL-1")
@pytest.mark.slow
def test_every_source_gives_what_jax_holds_after_a_step(trained, tmp_path):
    outline, lowered, state = trained
    right = really_held(state)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(7, args=ocp.args.StandardSave(state))
    (tmp_path / "step.mlir").write_text(lowered.as_text(debug_info=True))
    (tmp_path / "step.hlo").write_text(lowered.as_text("hlo", debug_info=True))
    for source in (state, tmp_path / "run", tmp_path / "step.mlir", tmp_path / "step.hlo"):
        assert rs.explain_memory(source).bytes_by_device == right, source
    assert rs.explain_memory(outline, MESH, LOGICAL).bytes_by_device == right
    from_params = rs.explain_memory(outline["params"], MESH, LOGICAL, optimizer="adam")
    assert from_params.bytes_per_device == right[0] - 4  # all but Adam's count of steps
    names = [row["name"] for row in rs.explain_memory(tmp_path / "step.mlir").to_json()["tensors"]]
    assert "state.params.params.Embed_0.embedding" in names


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}])
def test_orbax_in_its_other_layouts(options, tmp_path):
    w = jax.device_put(jnp.zeros((8, 6), jnp.bfloat16), NamedSharding(MESH, P("fsdp", "tp")))
    tree = {"w": w, "alone": jax.device_put(jnp.zeros(5), jax.devices()[6])}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "saved", tree)
    assert rs.explain_memory(tmp_path / "saved").bytes_by_device == really_held(tree)
    assert rs.explain_memory(tmp_path / "saved", "fsdp=2,tp=1").bytes_per_device == 48 + 20


@pytest.mark.filterwarnings("error::DeprecationWarning:refshard")
def test_an_nnx_model_and_a_key():
    init = nnx.with_partitioning(nnx.initializers.zeros, ("fsdp", "tp"), eager_sharding=False)
    model = nnx.eval_shape(lambda: nnx.Linear(8, 4, kernel_init=init, rngs=nnx.Rngs(0)))
    key = jax.ShapeDtypeStruct((3,), jax.random.key(0).dtype)
    for tree in (model, nnx.state(model)):
        report = rs.explain_memory({"model": tree, "key": key}, "fsdp=4,tp=2")
        assert report.bytes_per_device == 8 * 4 * 4 // 8 + 4 * 4 + 3 * 8
        assert "no shardings" not in report.text()


@pytest.mark.rule("MODEL-3")
def test_logical_rules_resolve_as_flax_resolves_them():
    rng, names, axes = random.Random(0), list("abcde"), list("wxyz")
    for _ in range(500):
        choices = [None, rng.choice(axes), *(tuple(rng.sample(axes, n)) for n in (1, 2, 3))]
        rules = [(rng.choice(names), rng.choice(choices)) for _ in range(rng.randrange(8))]
        dims = tuple(rng.sample([*names, None, None], rng.randrange(5)))
        ours = [LogicalRule(n, (a,) if isinstance(a, str) else a or ()) for n, a in rules]
        assert mesh_spec(dims, ours) == rs.P(*nn.logical_to_mesh_axes(dims, rules)), (dims, rules)


@pytest.fixture
def folder(tmp_path):
    """A model in two files with an index, as the Hugging Face hub keeps one."""
    homes = {name: f"model-{1 + name.startswith('layers')}.safetensors" for name in WEIGHTS}
    (tmp_path / "model").mkdir()
    for file in set(homes.values()):
        part = {name: array for name, array in WEIGHTS.items() if homes[name] == file}
        save_file(part, tmp_path / "model" / file, metadata={"format": "pt"})
    index = json.dumps({"metadata": {}, "weight_map": homes})
    (tmp_path / "model" / "model.safetensors.index.json").write_text(index)
    (tmp_path / "rules.json").write_text(json.dumps(RULES))
    return tmp_path


def test_the_command_on_safetensors(folder):
    flags = ["--mesh", "fsdp=4,tp=2", "--rules", "rules.json"]
    done = refshard("memory", "model", *flags, "--json", "--svg", "m.svg", cwd=folder)
    assert json.loads(done.stdout)["bytes_per_device"] == HELD
    assert "embed.weight" in (folder / "m.svg").read_text()
    done = refshard("memory", "model", *flags, "--memory", "4KB", cwd=folder)
    assert done.returncode == 1
    assert "embed.weight is copied along fsdp, tp" in done.stdout
    assert "layers.*.mlp.up.weight (x2)" in done.stdout
    assert "Activations are not counted" in done.stdout


@pytest.mark.rule("MODEL-2")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '{"mlp/up": ["tp", "fsdp"], "": null}'),
        ("r.toml", "[rules]\n'mlp\\.up' = \"PartitionSpec('tp', ('fsdp',))\"\n'.*' = []"),
        ("r.toml", "[[rules]]\npattern = 'up'\nspec = ['tp', ['fsdp']]"),
        ("r.yaml", "- mlp\\.up: P('tp', 'fsdp')\n- .*: P()"),
        ("r.yaml", "mlp.up: [tp, fsdp]\n.*: None"),
        (
            "r.yml",
            "steps: 5\nrules: [[up, [mlp, embed]]]\n"
            "logical_axis_rules: [['embed', ['fsdp', 'expert']], [mlp, fsdp], [mlp, [tp]]]",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_in_each_form(name, text, encoding, tmp_path):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert rs.explain_memory(WEIGHTS, "fsdp=4,tp=2", tmp_path / name).bytes_per_device == HELD


def test_slips_in_the_rules_are_each_reported():
    rules = [["embed", "P('x')"], ["norm", "P(None, 'x')"], ["s\\.0", "P('x')"], ["head", "P()"]]
    report = rs.explain_memory(WEIGHTS, "x=8", rules)
    assert {(each.kind, each.subject) for each in report.problems} == {
        ("indivisible", "embed.weight"),
        ("rank", "norm.weight"),
        ("no-rule", "layers.1.mlp.up.weight"),
        ("unused-rule", "head"),
    }
    whole = 4096 + 512 + 64
    assert list(report.bytes_by_device.values()) == [whole + 13 * 32] * 7 + [whole + 9 * 32]


def test_a_logical_rule_for_activations_is_no_slip_but_a_misspelt_one_is():
    logical = [["activation_batch", "x"], ["length", None], ["embed", "x"], ["mpl_dim", "y"]]
    rules = {"rules": [["up", ["mlp_dim", "embed"]], [".*", []]], "logical_axis_rules": logical}
    (problem,) = rs.explain_memory(WEIGHTS, "x=4,y=2", rules).problems
    assert (problem.kind, problem.subject) == ("no-rule", "mlp_dim")
    assert "'mpl_dim'" in problem.message


def test_training_state_in_its_dtypes():
    model = {"w": np.zeros((8, 8), np.float32), "step": 0, "opt_state": np.zeros(2, np.float32)}
    options = {"dtype": "bf16", "gradients": True, "optimizer": "adam", "master_dtype": "f32"}
    report = rs.explain_memory(model, "x=4", [["^w", "P('x')"]], **options)
    roles = {"model": 32 + 4 + 4, "gradients": 32, "optimizer": 128, "master weights": 64}
    assert report.to_json()["bytes_by_role"] == roles


@pytest.mark.rule("MODEL-4")
def test_the_meshes_that_fit_are_those_that_fit_when_asked_one_by_one():
    report = rs.explain_memory(WEIGHTS, None, RULES, devices=64, memory=3600)
    right = []
    for tp, fsdp in ((2**a, 2**b) for a in range(7) for b in range(7 - a)):
        mesh = {"replica": 64 // tp // fsdp, "tp": tp, "fsdp": fsdp}
        one = rs.explain_memory(WEIGHTS, mesh, RULES, memory=3600)
        if one.fits and not one.problems:
            right.append(mesh)
    assert 0 < len(right) == len(report.fitting_meshes) < 20
    assert all(mesh in report.fitting_meshes for mesh in right)
    assert rs.explain_memory(WEIGHTS, None, RULES, devices=64, memory=3000).fits is False


def with_header(change):
    def spoil(data):
        length = int.from_bytes(data[:8], "little")
        header = change(data[8 : 8 + length])
        return len(header).to_bytes(8, "little") + header + data[8 + length :]

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\xff" * 8 + data[8:], "header claims"),
        (lambda data: b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (with_header(lambda text: text.replace(b"[64,16]", b"[64,17]")), "takes 4,352 bytes"),
        (with_header(lambda text: text.replace(b"[64,16]", b"[-64,-16]")), "no shape"),
        (with_header(lambda text: text.replace(b"F32", b"Q4K")), "not known"),
        (with_header(lambda text: b"[" * 100_000), "damaged"),
    ],
)
def test_a_damaged_file_gets_one_line(folder, spoil, words):
    path = folder / "model" / "model-2.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(rs.ShardingError, match=f"model-2.safetensors: .*{words}") as caught:
        rs.explain_memory(folder / "model", "x=2")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([["*.up", "P()"]], r"write \.\*"),
        ([["up", "P('pt')"]], "rule 'up'.*names 'pt'"),
        ([["up", "tp"]], "logical_axis_rules"),
        ([["up"]], "no pair"),
        ([], "no rule"),
        ({"logical_axis_rules": [["embed", "tp"]]}, "records no logical axes"),
    ],
)
def test_bad_rules_are_refused_with_the_cause(rules, words):
    with pytest.raises(rs.ShardingError, match=words):
        rs.explain_memory(WEIGHTS, "tp=2", rules)


@pytest.mark.parametrize("name", ["r.json", "r.yaml"])
def test_a_pattern_that_stands_twice_in_a_table_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"rules": {"up": ["tp"], "up": []}}')
    with pytest.raises(rs.ShardingError, match="two rules for 'up'"):
        rs.explain_memory(WEIGHTS, "tp=2", tmp_path / name)
    (tmp_path / name).write_text('{"steps": 1, "steps": 2, "rules": {"up": ["tp"]}}')
    once = rs.explain_memory(WEIGHTS, "tp=2", {"up": ["tp"]})
    assert rs.explain_memory(WEIGHTS, "tp=2", tmp_path / name).to_json() == once.to_json()


def test_a_spec_that_yaml_cuts_at_its_comma_asks_for_quotes(tmp_path):
    (tmp_path / "r.yaml").write_text("- [norm, []]\n- [up, P('tp', 'fsdp')]")
    with pytest.raises(rs.ShardingError, match="line 2, column 22; put each spec in double quotes"):
        rs.explain_memory(WEIGHTS, "fsdp=4,tp=2", tmp_path / "r.yaml")


@pytest.mark.parametrize("path", ["model", "model/model-1.safetensors"])
def test_explain_sends_a_checkpoint_to_memory(folder, path):
    done = refshard("explain", path, cwd=folder)
    assert done.returncode == 2
    assert "use `refshard memory`" in done.stderr


def test_names_stay_text():
    report = rs.explain_memory({"<script>\x1b[2J": np.zeros(4)}, "x=2")
    assert "\x1b" not in report.text()
    assert "<script>" not in report.svg()


@pytest.mark.rule("MODEL-5")
def test_a_move_from_training_to_serving(folder):
    (folder / "serve.json").write_text(json.dumps([["weight", ["tp"]]]))
    flags = ["--mesh", "fsdp=4,tp=2", "--rules", "rules.json"]
    to = ["--to-mesh", "tp=4", "--to-rules", "serve.json", "--devices-per-host", "2", "--json"]
    move = json.loads(refshard("plan", "model", *flags, *to, cwd=folder).stdout)
    # Device d needs 16 rows of two matrices. It has a quarter of their columns if d is 0 or 3.
    assert [each["bytes_received"] for each in move["devices"]] == [1536, 2048, 2048, 1536] + [
        0
    ] * 4
    sent, crossing = Counter(), 0
    for each in move["transfers"]:
        sent[each["sender"]] += each["nbytes"]
        crossing += each["nbytes"] * (each["sender"] // 2 != each["receiver"] // 2)
    assert move["transfers_complete"]
    assert [each["bytes_sent"] for each in move["devices"]] == [sent[at] for at in range(8)]
    assert sum(host["bytes_received_from_other_hosts"] for host in move["hosts"]) == crossing

    for name, mesh, rules in (("a", "fsdp=4,tp=2", "rules.json"), ("b", "tp=4", "serve.json")):
        saved = rs.explain_memory(folder / "model", mesh, folder / rules).to_json()
        (folder / f"{name}.json").write_text(json.dumps(saved))
    assert "7 KiB in all" in refshard("plan", "a.json", "b.json", cwd=folder).stdout


@pytest.mark.parametrize("command", ["memory model --mesh x=2", "explain {devices=[2]<=[2]}"])
def test_a_picture_replaces_an_older_file_whole(folder, command):
    (folder / "kept").write_text("older")
    (folder / "old.svg").hardlink_to(folder / "kept")
    for name in ("old.svg", "new/folder.svg"):
        assert refshard(*command.split(), "--svg", name, cwd=folder).returncode == 0
    printed = refshard(*command.split(), "--svg", "-", cwd=folder).stdout.strip()
    assert printed == (folder / "old.svg").read_text() == (folder / "new/folder.svg").read_text()
    assert (folder / "kept").read_text() == "older"  # which writing in place would have changed


def test_a_move_to_other_machines_accounts_for_every_tensor():
    tree = {name: np.zeros((8, 32), np.int8) for name in "abcdefghij"}
    before, after = (rs.explain_memory(tree, on, [[".", ["x"]]]) for on in ("x=4", "x=2@8,9"))
    shown = " ".join(rs.explain_move(before, after, devices_per_host=8).text().split())
    assert "Devices receive 1.25 KiB each Devices send 640 B each" in shown
    assert "512 B 2 more" in shown
    assert "same id" not in shown


def test_plan_takes_a_lowered_dump_for_a_model(tmp_path):
    def dump(name, *specs):
        on = Mesh(np.array(jax.devices()), ("x",))
        arrays = [
            jax.ShapeDtypeStruct((8, 8), "int8", sharding=NamedSharding(on, s)) for s in specs
        ]
        (tmp_path / name).write_text(jax.jit(lambda *each: sum(each)).lower(*arrays).as_text())
        return tmp_path / name

    def moved(*arguments):
        move = json.loads(refshard("plan", *arguments, "--json").stdout)
        return move["kind"], move["total_bytes"]

    split, whole = dump("split", P("x"), P("x")), dump("whole", P(), P())
    assert moved(split, whole) == ("model-move", 2 * 8 * 56)
    assert moved(split, "--to-mesh", "x=1") == ("model-move", 2 * 56)
    assert moved(dump("one", P("x")), "{replicated}") == ("plan", 8 * 56)
    assert "in the target" in refshard("plan", split, "--to-mesh", "y=8").stderr


def test_a_scalar_needs_no_rule_and_a_bare_model_asks_for_some():
    tree = {"count": np.zeros((), np.int32), "w": np.zeros(8, np.int8)}
    ruled = rs.explain_memory(tree, "x=2", [["w", ["x"]]])
    assert not ruled.problems
    assert "--rules" not in ruled.text()
    bare = rs.explain_memory(tree, "x=2")
    assert "--rules" in bare.text()
    assert "No rule" not in bare.text()
    moved = rs.explain_move(ruled, bare).text(width=200)
    assert "The target records no shardings, so it is replicated; give --to-rules" in moved
    assert "problem" not in moved


def test_the_picture_counts_the_tensors_that_it_has_no_bar_for():
    tree = {name: np.zeros(50, np.int8) for name in "abcdefghijklmnopqrs"}
    picture = rs.explain_memory(tree, "x=1").svg()
    assert ">3 more<" in picture
    assert ">150 B<" in picture


@pytest.mark.parametrize(("size", "words"), [(2**21 + 1, "1 MiB on each"), (3, "1 B on the empt")])
def test_devices_are_told_apart_only_if_their_sizes_read_differently(size, words):
    tree = {"w": jax.ShapeDtypeStruct((size,), "int8")}
    assert words in rs.explain_memory(tree, "x=2", [["w", ["x"]]]).text()
