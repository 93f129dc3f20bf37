"""Text for people: its width, its colour, and names that try to steer the terminal."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from layered import rename, save_layers

ESCAPES = "\x1b[2J\x1b]0;title\x07\r\n\x9b\u202e"
LONG = "/long" * 60
COMMANDS = [
    ["inspect"],
    ["bench", "--runs", "1"],
    ["explain"],
    ["explain", "--all"],
    ["profile"],
    ["compare", "--against", "model.onnx"],
    ["run"],
    ["optimize", "-o", "out.onnx"],
]


@pytest.fixture
def model(tmp_path):
    names = {"/layer.0/MatMul": ESCAPES, "/layer.0/Tanh": LONG, "/layer.0/Mul": "é" * 150}
    return rename(save_layers(tmp_path / "model.onnx"), names | {"x3": "y" + ESCAPES + LONG})


def on_a_terminal(opfuse, *args, **variables):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    output = b""
    with subprocess.Popen([opfuse.path, *args], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):  # The program's end closes the terminal.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def has_controls(text):
    return bool(re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_output_fits_100_columns_and_holds_only_text(opfuse, model, words):
    done = opfuse(words[0], model, *words[1:], cwd=model.parent)
    assert not has_controls(done.stdout + done.stderr)
    assert "\ufffd" not in done.stdout, "a line was broken inside a character"
    assert max(map(len, done.stdout.splitlines())) <= 100


def test_the_ir_the_sources_and_a_suggestion_hold_only_text(opfuse, model):
    assert not has_controls(opfuse("explain", model, "--source").stdout)
    message = opfuse("explain", model, "--isolate", ESCAPES + "x", status=2).stderr
    assert "did you mean" in message
    assert not has_controls(message)


def test_json_and_the_trace_keep_a_name_as_it_is(opfuse, model, tmp_path):
    text = opfuse("profile", model, "--json", "--trace", tmp_path / "trace.json").stdout
    assert not has_controls(text)
    assert json.loads(text)["kernels"][0]["nodes"][0] == ESCAPES
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert any(ESCAPES in event["args"].get("nodes", []) for event in events)


def test_only_a_terminal_gets_colour_unless_it_declines(opfuse, model):
    plain = opfuse("explain", model).stdout
    coloured = on_a_terminal(opfuse, "explain", model)
    assert coloured != plain
    assert re.sub("\x1b\\[\\d+m", "", coloured) == plain
    assert on_a_terminal(opfuse, "explain", model, NO_COLOR="1") == plain
    assert on_a_terminal(opfuse, "explain", model, TERM="dumb") == plain


def test_a_message_is_wrapped_on_a_terminal(opfuse, model):
    lines = on_a_terminal(opfuse, "explain", model, "--isolate", LONG + "x").splitlines()
    assert len(lines) > 1
    assert max(map(len, lines)) <= 100


def test_a_closed_pipe_ends_it_quietly(opfuse, model):
    reader, writer = os.pipe()
    os.close(reader)
    command = [opfuse.path, "explain", model]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
