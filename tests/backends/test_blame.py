"""Whose exception it is: a shipped adapter's, or the framework's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import refshard_backends
from refshard_backends._serve.blame import foreign_traceback, own_mistake
from refshard_conformance._judge.diagnosis import without_own_frames

ADAPTER = str(Path(refshard_backends.__file__).parent / "_jax" / "backend.py")


def framework_calls_back():
    raise TypeError("JaxBackend.__init__() got an unexpected keyword argument 'new'")


def raised_in_adapter(source):
    names = {"json": json, "callback": framework_calls_back, **vars(refshard_backends)}
    with pytest.raises(Exception) as caught:
        exec(compile(source, ADAPTER, "exec"), names)  # noqa: S102
    return caught.value


@pytest.mark.parametrize(
    ("source", "ours"),
    [
        ("json.missing", True),
        ("getattr(json, 'missing')", True),
        ("misspelt", True),
        ("{}['op']", True),
        ("a, b = [1]", True),
        ("json.loads()", True),
        ("callback()", True),
        ("raise RuntimeError('unreachable')", True),
        ("try: [][0]\nexcept Exception: raise Rejected('no') from None", True),
        ("json.loads('{')", False),
        ("int('native code has no frame')", False),
        ("raise Rejected('no')", False),
        ("try: json.loads('{')\nexcept Exception as e: raise RuntimeError('no') from e", False),
        ("try: json.loads('{')\nexcept Exception as e: raise e from None", False),
        ("try: int('x')\nexcept Exception as e: raise e from None", False),
        ("try: int('x')\nexcept Exception: raise", False),
    ],
)
def test_an_adapters_mistake_is_told_from_the_frameworks_error(source, ours):
    assert bool(own_mistake(raised_in_adapter(source))) == ours


def test_a_bad_call_inside_jax_is_not_taken_for_the_adapters():
    program = """
import jax
from refshard_backends import Options
from refshard_backends._jax.backend import JaxBackend
from refshard_backends._protocol.wire import to_json
from refshard_backends._serve.worker import reply_to
from refshard_conformance._case.ids import parse_id

backend = JaxBackend(Options(devices=2))
jax.lax.rev_p.abstract_eval = lambda operand: None
question = to_json(parse_id("case/x=2/f32[2]@P(x)/rev(v0,dimensions=(0))/jit").question)
print(reply_to(backend, {"type": "run", "question": question}))
"""
    reply = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "unexpected keyword argument 'dimensions'" in reply
    assert "'ours'" not in reply


def test_our_own_frames_are_left_out():
    text = foreign_traceback(raised_in_adapter("json.loads('{')"))
    assert "decoder.py" in text
    assert ADAPTER not in text
    listed = f"bad slice\n\nSuspected Python Code Location:\n  {ADAPTER}:4:1 [run]\n  <string>:1"
    assert without_own_frames(listed) == "bad slice"
    nested = f'bad\n\tat loc("psum"(callsite("run"("{ADAPTER}":4:1)))\nmore'
    assert without_own_frames(nested) == 'bad\n\tat loc("psum"\nmore'
    quoted = "\n    return run()\n           ^"
    noted = f"UNKNOWN: {ADAPTER}:4:1: error: bad{quoted}\n{ADAPTER}:9:1: note: called from{quoted}"
    assert without_own_frames(noted) == "UNKNOWN: error: bad"
