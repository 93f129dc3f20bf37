"""The forms in which users give inputs: folders, archives and values, and flags given twice."""

import zipfile

import numpy as np
import pytest

from harness import (
    DATA,
    assert_same_tensors,
    normal,
    read_tensors,
    save_linear_relu_div,
    save_text,
)

A, B = normal(3, 4), normal(3, 4)[::-1] * 3
POINTER = (DATA / "bad-models" / "lfs_pointer.onnx").read_bytes()


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_difference("a", "b")


def save_difference(first, second):
    ports = f"float[n, 4] {first}, float[n, 4] {second}"
    save_text("m.onnx", f"g ({ports}) => (float[n, 4] d) {{ d = Sub({first}, {second}) }}")


@pytest.fixture
def run(opfuse):
    def outputs(*flags):
        done = opfuse("run", "m.onnx", "--device", "cpu", "--outputs", "out", *flags)
        assert done.stderr == ""
        return read_tensors("out", "output")

    return outputs


@pytest.fixture
def refusal(opfuse):
    return lambda *flags: opfuse("run", "m.onnx", "--device", "cpu", *flags, status=2).stderr


@pytest.mark.parametrize(
    ("names", "files"),
    [
        ("a b", "a b"),
        ("a b", "input_0 b"),
        ("input_1 input_2", "input_1 input_2"),
        ("input_1 mask", "input_1 mask"),
        ("input_1 input_2", "input_0 input_1"),
    ],
)
def test_a_folder_of_named_files(run, names, files):
    save_difference(*names.split())
    for name, array in zip([*files.split(), "d", "labels"], (A, B, A, A), strict=True):
        np.save(name, array)
    assert_same_tensors(run("--inputs", "."), {"d": A - B})


@pytest.mark.parametrize(
    ("names", "files", "cause"),
    [
        ("pixels mask", "pixel mask", "did you mean 'pixels.npy'?"),
        ("input_1 input_0", "input_1 input_0", "the position of another"),
        ("a b", "c", "input_0.pb or 'a.npy'"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(refusal, names, files, cause):
    save_difference(*names.split())
    for name in files.split():
        np.save(name, A)
    assert cause in refusal("--inputs", ".")


@pytest.mark.parametrize("is_zip64", [False, True], ids=["zip", "zip64"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive(opfuse, run, save, is_zip64, monkeypatch):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)  # As for an archive of over 2 GB.
    save("named.npz", b=np.asfortranarray(B), a=A.astype(">f4"), d=A - B)
    save("unnamed.npz", A, B)
    save("one.npz", B)
    for flags in (
        "--inputs named.npz",
        "--inputs unnamed.npz",
        "--input a=named.npz --input b=one.npz",
    ):
        assert_same_tensors(run(*flags.split()), {"d": A - B})
    flags = ("--inputs", "named.npz", "--expected", "named.npz", "--device", "cpu")
    assert opfuse.json("compare", "m.onnx", *flags)["outputs"][0]["expected"]["agrees"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": A, "c": B}, "holds 'c', and the model's inputs are 'a', 'b'"),
        ({"a": np.array([{}])}, "'a' in 'in.npz': its element type is not a plain number"),
        ({"a": A.astype(np.float64)}, "input 'a' is f64[3,4]"),
        ({}, "none of the model's inputs"),
    ],
)
def test_a_wrong_archive_is_refused(refusal, arrays, cause):
    np.savez("in.npz", **arrays)
    assert cause in refusal("--inputs", "in.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_never_misread(opfuse, save, tmp_path):
    path = tmp_path / "in.npz"
    save(path, a=A, b=B)
    whole = path.read_bytes()
    flags = ("--input", "a=in.npz", "--input", "b=in.npz", "--outputs", "out", "--device", "cpu")
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        done = opfuse("run", "m.onnx", *flags, status=None)
        if done.returncode == 0:  # Such as a change to a member's date.
            assert_same_tensors(read_tensors("out", "output"), {"d": A - B})
        else:
            assert (done.returncode, "'in.npz'" in done.stderr) == (2, True), done.stderr
    path.write_bytes(whole[:-1])
    assert "truncated" in opfuse("run", "m.onnx", *flags, status=2).stderr


@pytest.mark.parametrize(
    ("declared", "text", "expected"),
    [
        ("bool", "true", np.array(True)),
        ("bool[1]", "False", np.array([False])),
        ("bool", "1", np.array(True)),
        ("int64", "-9007199254740993", np.array(-9007199254740993)),
        ("uint64", "18446744073709551615", np.array(2**64 - 1, np.uint64)),
        ("int32[n, 1]", "7", np.array([[7]], np.int32)),
        ("float", "-2.5e-1", np.array(-0.25, np.float32)),
        ("float16", "3", np.array(3, np.float16)),
        ("double", "-inf", np.array(-np.inf)),
    ],
)
def test_a_scalar(run, declared, text, expected):
    save_text("m.onnx", f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    assert_same_tensors(run("--input", f"x={text}"), {"y": expected}, rtol=0, atol=0)


def test_a_scalar_chooses_a_branch(run):
    save_text(
        "m.onnx",
        """g (float[3, 4] a, bool flag) => (float[3, 4] y) { y = If(flag) <
            then_branch = t () => (float[3, 4] p) { p = Neg(a) },
            else_branch = e () => (float[3, 4] q) { q = Abs(a) }> }""",
    )
    np.save("a.npy", A)
    for flag, y in (("true", -A), ("false", abs(A))):
        assert_same_tensors(run("--inputs", ".", "--input", f"flag={flag}"), {"y": y})


@pytest.mark.parametrize(
    ("declared", "text", "cause"),
    [
        ("bool", "2", "neither true nor false"),
        ("int64", "1.5", "not a whole number that i64 holds"),
        ("int64", "true", "not a whole number"),
        ("uint8", "256", "not a whole number that u8 holds"),
        ("uint8", "-1", "not a whole number"),
        ("float16", "1e6", "not a number that f16 holds"),
        ("float[3]", "1", "it is f32[3], so it takes a file"),
        ("float", "0,5", "cannot read '0,5'"),
    ],
)
def test_a_wrong_scalar_is_refused(refusal, declared, text, cause):
    save_text("m.onnx", f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")
    message = refusal("--input", f"x={text}")
    assert "input 'x'" in message
    assert cause in message


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("weights", ""),
        ("x.npy", "--input x=x.npy"),
        ("x.npz", "--inputs x.npz"),
        ("input_0.pb", "--inputs ."),
    ],
)
def test_a_git_lfs_pointer_is_named(refusal, name, flags, tmp_path):
    # These weights are smaller than the pointer, so it would pass for them.
    storage = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    save_linear_relu_div(tmp_path / "m.onnx", width=2, **storage)
    (tmp_path / name).write_bytes(POINTER)
    assert f"{name}' is a Git LFS pointer" in refusal(*flags.split())


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("--dim", "n=2", "n=3"),
        ("--dim", "n=2", " n =1:2:3"),
        ("--shape", "a=2,4", "a=3,4"),
        ("--input", "a=one.npy", "a=other=.npy"),
        ("--expect", "d=one.npy", "d=other.npy"),
        ("--precision", "fp16", "fp32"),
        ("--device", "cpu", "cuda"),
        ("--seed", "1", "2"),
        ("--report", "one.html", "other.html"),
    ],
)
def test_a_flag_cannot_contradict_itself(opfuse, flag, first, second):
    message = opfuse.json("compare", "m.onnx", flag, first, flag, second, status=2)["error"]
    assert f"{flag} is given twice, as '{first}' and as '{second}'" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"Wave (x", "'bodies': this is not a function"), ("#".encode("utf-16"), "not UTF-8 text")],
)
def test_a_bad_file_of_definitions_is_named(refusal, text, cause, tmp_path):
    (tmp_path / "bodies").write_bytes(text)
    assert cause in refusal("--define", "bodies")


def test_flags_that_agree_may_repeat(opfuse):
    flags = "--dim n=3 --dim n=3 --shape a=3,4 --shape b=3,4 --isolate d --isolate d*"
    assert opfuse.json("run", "m.onnx", *flags.split())["outputs"][0]["shape"] == [3, 4]
