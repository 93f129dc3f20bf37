"""Runs each page's examples in order, in a folder of their own, as on a machine with no GPU.

Downloads, `opfuse` commands and Python blocks run. Commands that build or install do not.
"""

import os
import re
import shlex
import subprocess
import sys
from itertools import groupby

import numpy as np
import onnx
import pytest
from manual import PAGES, blocks, name_of, prose, shows
from onnx import numpy_helper

from harness import ROOT, normal
from test_published_model import download

MODEL = """<ir_version: 10, opset_import: ["": 20]>
    mlp (float[batch, 64] x) => (float[batch, 64] y) {
        [fc1] hidden = MatMul(x, w1)
        [scale] scaled = Div(hidden, three)
        [relu] positive = Relu(scaled)
        [fc2] logits = MatMul(positive, w2)
        [softmax] y = Softmax(logits)
    }"""


@pytest.fixture
def reader_folder(tmp_path, monkeypatch):
    """Has the files that examples take for granted, such as model.onnx."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build" / "python"), prepend=os.pathsep)
    model = onnx.parser.parse_model(MODEL)
    w1, w2 = normal(2, 64, 64) / 8
    weights = {"w1": w1, "w2": w2, "three": np.array(3, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, "model.onnx")
    (tmp_path / "data").mkdir()
    np.save("data/x.npy", normal(8, 64))
    np.save("large.npy", normal(8, 64) * 1e5)
    (tmp_path / "models").symlink_to(ROOT / "models")
    return tmp_path


def is_python_program(block):
    return block.language == "python" and "file" not in block.marks


def is_runnable(block):
    if "gpu" in block.marks or "from" in block.marks:
        return False
    has_step = any(command.startswith(("opfuse ", "hf ")) for command, _ in block.commands())
    return has_step or is_python_program(block) or "file" in block.marks


def without_measurements(text):
    """Times and errors differ between machines, but counts do not."""
    return re.sub(r"\d+\.\d+(e[-+]\d+)?", "0.0", text.replace("\\\n", ""))


def run_commands(block, opfuse, folder):
    commands = block.commands()
    for number, (command, shown) in enumerate(commands, 1):
        match shlex.split(command, comments=True):
            case ["opfuse", *args]:
                status = int(block.marks.get("status", 0)) if number == len(commands) else 0
                printed = opfuse(*args, status=status).stdout
                assert not shown or shows(*map(without_measurements, (shown, printed))), (
                    f"$ {command}\n{printed}"
                )
            case ["hf", "download", "Xenova/all-MiniLM-L6-v2", *files, "--local-dir", "."]:
                for file in files:
                    (folder / file).parent.mkdir(exist_ok=True)
                    (folder / file).symlink_to(download(file))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_runnable, blocks(page)))], ids=name_of
)
def test_examples(opfuse, reader_folder, page):
    for is_python, group in groupby(filter(is_runnable, blocks(page)), is_python_program):
        if is_python:  # Neighbouring blocks share their variables.
            program = "".join(block.text for block in group)
            subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
            continue
        for block in group:
            if "file" in block.marks:
                (reader_folder / block.marks["file"]).write_text(block.text)
            run_commands(block, opfuse, reader_folder)


def test_the_table_for_users_of_other_tools(opfuse, reader_folder):
    commands = re.findall(r"`opfuse ([^`]+)` \|", prose(ROOT / "docs" / "migrating.md"))
    assert commands
    for command in commands:
        opfuse(*shlex.split(command))
