import json

import pytest

from command import refshard
from refshard_backends import Options
from refshard_conformance import Launch, SetupError, load_known_failures
from refshard_conformance._run.calls import RemoteLibrary, regression_calls
from refshard_conformance._workers.session import Session


@pytest.fixture(scope="module")
def library(interpreter):
    with Session(
        Launch("torch", interpreter("torch"), Options(devices=4, mode="local"))
    ) as session:
        yield RemoteLibrary(session)


def test_each_witness_in_a_library_is_a_regression_call():
    witnesses = {each.witness for each in load_known_failures()}
    own = {each for each in witnesses if each.startswith("library:torch/")}
    assert own
    assert own <= set(regression_calls())


def test_a_backend_without_a_library_says_so(tmp_path):
    done = refshard("hunt", "--library", "--backend", "reference", "--out", tmp_path)
    assert (done.returncode, "has no library" in done.stderr) == (2, True)


@pytest.mark.environments
@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("2x2/f64[3,2]@S0,S1;f64[2,3]@R,Psum/torch.mm(v0,v1)/grad=0+1", "pass"),
        ("2/f64[2]@S0/v0.sum().fill_(5)", "wrong"),
        ("2/f64[4]@S0/torch.rand_like(v0)", "inconclusive"),
        ("2/f64[4]@S0/torch.empty_like(v0)", "inconclusive"),
        ("2/f64[4]@S0/torch.unique(v0)", "unsupported"),
    ],
)
def test_verdicts(library, call, verdict):
    assert library.judge(f"library:torch/{call}").verdict == verdict


@pytest.mark.environments
@pytest.mark.parametrize(
    "expression",
    [
        *("torch.load('x')", "torch.os.getpid()", "torch.from_file('x')", "open('x')"),
        *("v0.__class__", "v0.numpy().tofile('x')", "[v0 for v0 in v0]", "v1", "v0.add("),
    ],
)
def test_an_id_can_only_compute_on_tensors(library, expression):
    with pytest.raises(SetupError, match="is not a call of torch's library"):
        library.describe(f"library:torch/2/f64[2]@S0/{expression}")


@pytest.mark.environments
def test_a_failure_shrinks_to_its_trigger(library):
    operands = "f64[5,3]@R,S0;f64[5,3]@Psum,S0"
    call = library.describe(
        f"library:torch/2x2/{operands}/torch.nn.functional.mse_loss(v0,v1.neg(),reduction='mean')"
    )
    small, _, _ = library.shrunk(call, library.judge(call.id), 600)
    assert small.id.startswith("library:torch/2/f64[3,1]")
    assert "operand:uneven" in small.features
    assert {"operand:partial", "argument:reduction"}.isdisjoint(small.features)


@pytest.mark.environments
def test_a_hunt_saves_findings_that_can_be_run_again(interpreter, tmp_path):
    python = interpreter("torch-2.16")
    flags = ["--backend", "torch", "--python", python, "--no-shipped-failures"]
    limits = ["--seed", 1, "--cases", 19, "--jobs", 1, "--out", tmp_path]
    done = refshard("hunt", "--library", *flags, *limits)
    assert done.returncode == 1, done.stderr
    assert len(json.loads((tmp_path / "hunt.json").read_text())["library"]["reached"]) > 1
    findings = json.loads((tmp_path / "findings.json").read_text())
    finding = next(each for each in findings if each["verdict"] == "wrong")
    assert finding["ops"][0] in (tmp_path / "report.html").read_text()
    assert "def f(v0" in (tmp_path / finding["reproducer"]).read_text()
    assert refshard("replay", finding["id"], *flags).returncode == 1
