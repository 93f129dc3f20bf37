"""Broken and unsupported files. They are described in tests/data/bad-models."""

import onnx
import pytest

from harness import DATA

FOLDER = DATA / "bad-models"
# What the message must name.
INVALID = {
    "empty.onnx": ["empty.onnx", "is empty"],
    "truncated.onnx": ["truncated.onnx", "is truncated"],
    "text.onnx": ["text.onnx", "not an ONNX model"],
    "lfs_pointer.onnx": ["lfs_pointer.onnx", "Git LFS", "git lfs pull"],
    "cycle.onnx": ["a cycle", "'first'"],
    "missing_producer.onnx": ["'ghost'", "'sum'"],
    "duplicate_name.onnx": ["'twice'", "more than once"],
    "short_initializer.onnx": ["'weight'", "24 bytes", "needs 64"],
    "dims_overflow.onnx": ["'weight'", "too large"],
    "negative_dim.onnx": ["'weight'", "negative dimension -4"],
    "external_missing.onnx": ["'weight'", "absent.bin"],
    "nested/external_parent_dir.onnx": ["'weight'", "../weights.bin", "outside"],
    "external_offset_past_end.onnx": ["'weight'", "weights.bin", "4096"],
    "matmul_shape_mismatch.onnx": ["'project'", "[2,4]", "[3,4]"],
}
UNSUPPORTED = ["unknown_custom_op.onnx", "huge_constant_of_shape.onnx"]


def test_every_file_is_covered():
    files = {str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.onnx")}
    assert files == {*INVALID, *UNSUPPORTED}


@pytest.mark.parametrize("command", ["optimize", "run", "compare", "explain"])
@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_model_is_refused_with_its_cause(opfuse, name, command, tmp_path):
    flags = ["-o", tmp_path / "out.onnx"] if command == "optimize" else []
    done = opfuse(command, FOLDER / name, *flags, status=2, timeout=60)
    for words in INVALID[name]:
        assert words in done.stderr
    assert done.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_operator_survives_optimize(opfuse, tmp_path):
    opfuse("optimize", FOLDER / "unknown_custom_op.onnx", "-o", tmp_path / "out.onnx")
    before, after = onnx.load(FOLDER / "unknown_custom_op.onnx"), onnx.load(tmp_path / "out.onnx")
    (old,), (new,) = ([n for n in m.graph.node if n.op_type == "Mystery"] for m in (before, after))
    assert (new.domain, new.attribute) == (old.domain, old.attribute)
    assert all(opset in after.opset_import for opset in before.opset_import)


def test_running_an_unknown_operator_names_it(opfuse, device):
    done = opfuse("run", FOLDER / "unknown_custom_op.onnx", "--device", device, status=2)
    for words in ("'custom'", "Mystery", "com.example"):
        assert words in done.stderr


def test_optimize_leaves_a_huge_constant_unfolded(opfuse, tmp_path):
    opfuse("optimize", FOLDER / "huge_constant_of_shape.onnx", "-o", tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert (tmp_path / "out.onnx").stat().st_size < 10_000


def test_a_huge_constant_is_an_error_or_never_stored(opfuse, device):
    model = FOLDER / "huge_constant_of_shape.onnx"
    done = opfuse("run", model, "--device", device, status=None, timeout=60)
    assert done.returncode in (0, 2, 3), done.stderr
    if done.returncode != 0:
        assert "'fill'" in done.stderr or "'big'" in done.stderr
        assert "4000000000000 bytes" in done.stderr


@pytest.mark.parametrize(
    "node",
    [
        "EyeLike <dtype = 1>",
        'RegexFullMatch <pattern = "a">',
        "ai.onnx.ml.LabelEncoder <keys_floats = [1.0], values_floats = [2.0]>",
    ],
)
def test_an_input_of_unknown_type_is_no_crash(node, opfuse, tmp_path):
    model = onnx.parser.parse_model(f"""<ir_version: 10,
        opset_import: ["": 20, "mine": 1, "ai.onnx.ml": 4]>
        g (float[2,2] x) => (float[2,2] y) {{ u = mine.Mystery(x)  y = {node} (u) }}""")
    onnx.save(model, tmp_path / "in.onnx")
    report = opfuse.json("optimize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")
    assert report["after"] == report["before"]
