"""`compare --against` over many samples, with thresholds, and where the two models part."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from graphs import parse, save
from harness import run_onnxruntime, write_tensors
from layered import with_weights

CLASSIFIER = """g (float[n, 32] x) => (float[n, 10] y) {
    [fc1] p = MatMul(x, w1)  [relu1] r = Relu(p)  [fc2] q = MatMul(r, w2)  [relu2] s = Relu(q)
    [head] y = MatMul(s, w3) }"""
SAMPLES = [
    {"x": np.random.default_rng(n).standard_normal((n, 32), np.float32)} for n in (7, 30, 11)
]


@pytest.fixture
def model(tmp_path):
    shapes = {"w1": (32, 32), "w2": (32, 32), "w3": (32, 10)}
    return with_weights(tmp_path / "fp32.onnx", CLASSIFIER, shapes)


@pytest.fixture
def samples(tmp_path):
    """One in each form."""
    write_tensors(tmp_path / "samples" / "set_0", SAMPLES[0])
    np.savez(tmp_path / "samples" / "set_1.npz", **SAMPLES[1])
    np.save(tmp_path / "samples" / "set_2.npy", SAMPLES[2]["x"])
    return tmp_path / "samples"


def with_changed(model, name, change):
    changed = onnx.load(model)
    (tensor,) = (tensor for tensor in changed.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))
    return save(changed, model.parent, "changed.onnx")


def quantized(model, kind):
    class Reader(quantization.CalibrationDataReader):
        left = iter(SAMPLES)

        def get_next(self):
            return next(self.left, None)

    path = model.with_name("int8.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic(model, path)
    else:
        quantization.quantize_static(
            model, path, Reader(), activation_type=quantization.QuantType.QUInt8
        )
    return path


def test_the_metrics_are_numpys(opfuse, device, model, samples):
    other = with_changed(model, "w2", lambda w: np.round(w * 8) / 8)
    flags = ["--against", other, "--samples", samples, "--top-k", 3, "--device", device]
    against = opfuse.json("compare", model, *flags, "--no-tune", status=1)["against"]
    got, wanted = ([run_onnxruntime(m, x)["y"] for x in SAMPLES] for m in (model, other))
    pairs = [(a.ravel(), b.ravel()) for a, b in zip(got, wanted, strict=True)]
    norm = np.linalg.norm
    cosines = [a @ b / norm(a) / norm(b) for a, b in pairs]
    got, wanted = np.concatenate(got), np.concatenate(wanted)
    errors = abs(got - wanted)

    def agreement(k):
        tops = (np.argsort(-rows)[:, :k] for rows in (got, wanted))
        return np.mean([len(set(a) & set(b)) / k for a, b in zip(*tops, strict=True)])

    (output,) = against["outputs"]
    assert against["samples"] == 3
    assert output["cosine"] == pytest.approx({"min": min(cosines), "mean": np.mean(cosines)}, 1e-5)
    assert (output["top_1"], output["top_k"]) == pytest.approx((agreement(1), agreement(3)))
    assert agreement(1) < 1
    percentiles = {f"p{p}": np.percentile(errors, p, method="inverted_cdf") for p in (50, 90, 99)}
    relative = max(norm(a - b) / norm(b) for a, b in pairs)
    assert output["error"] == pytest.approx(
        percentiles | {"max": errors.max(), "relative": relative}, rel=0.01
    )
    assert (against["first_difference"]["tensor"], against["first_difference"]["node"]) == (
        "q",
        "fc2",
    )
    assert [layer["tensor"] for layer in against["layers"]] == ["p", "r", "q", "s", "y"]


@pytest.mark.parametrize(
    ("flag", "loose", "tight", "phrase"),
    [
        ("--min-cosine", "0.9", "0.9999", "the cosine similarity is 0.9"),
        ("--min-top-1", "0.5", "1", "the top-1 agreement"),
        ("--min-top-k", "0.5", "1", "the top-k agreement"),
        ("--max-error", "p99=10", "p99=0.001", "the p99 error"),
        ("--max-error", "relative=0.9", "relative=0.01", "the relative error"),
    ],
)
def test_a_threshold_sets_the_exit_status(opfuse, model, samples, flag, loose, tight, phrase):
    other = with_changed(model, "w2", lambda w: np.round(w * 8) / 8)
    words = ["compare", model, "--against", other, "--samples", samples, "--device", "cpu", flag]
    opfuse(*words, loose)
    text = opfuse(*words, tight, status=1).stdout
    assert phrase in text
    assert "first part at q, from fc2 (MatMul)" in text
    assert "--bisect" not in text


def test_one_bad_sample_among_many_is_found(opfuse, tmp_path):
    for name, limit in (("wide.onnx", 100), ("clipped.onnx", 5)):
        text = f"g (float[4] x) => (float[4] y) <float most = {{{limit}}}> {{ y = Min(x, most) }}"
        save(parse(text), tmp_path, name)
    (tmp_path / "samples").mkdir()
    for number in range(12):
        np.save(tmp_path / "samples" / f"{number}.npy", np.float32([1, 2, 3, 6 * (number == 10)]))
    words = ["compare", "wide.onnx", "--against", "clipped.onnx", "--samples", "samples"]
    report = opfuse.json(*words, "--bisect", status=1, cwd=tmp_path)
    assert report["against"]["worst_sample"] == "samples/10.npy"
    assert report["bisect"]["cause"] == "expectation"
    (tmp_path / "samples" / "10.npy").unlink()
    assert opfuse.json(*words, cwd=tmp_path)["passed"]


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_quantized_model_gets_its_own_verdict(opfuse, device, model, samples, kind):
    flags = ["--samples", samples, "--device", device, "--no-tune"]
    int8 = quantized(model, kind)
    for first, second in ((int8, model), (model, int8)):
        against = opfuse.json("compare", first, "--against", second, *flags)["against"]
        assert against["relation"] == "quantized"
        assert 1e-3 < against["outputs"][0]["error"]["relative"] < 0.1
        # The static quantizer drops each Relu, and that is no error.
        assert 1e-3 < max(layer["error"] for layer in against["layers"]) < 0.1
    # The cosine alone does not see a wrong scale.
    scaled = with_changed(model, "w3", lambda w: w * 2)
    text = opfuse("compare", int8, "--against", scaled, *flags, status=1).stdout
    assert "the relative error is 0.5" in text
    assert "grows most at y" in text
    assert text.endswith("mismatch, as a quantized model\n")


def test_an_overflow_in_a_converted_model_is_where_they_part(opfuse, tmp_path):
    def saved(name, code, scale):
        text = f"""g (float[8, 8] x) => (float[8, 8] y) <float scale = {{{scale}}}> {{
            a = Cast <to = {code}> (x)  s = Cast <to = {code}> (scale)  [tanh] t = Tanh(a)
            [grow] big = Mul(t, s)  [square] huge = Mul(big, big)  y = Cast <to = 1> (huge) }}"""
        return save(parse(text), tmp_path, name)

    def compare(scale, **options):
        words = [saved("fp16.onnx", 10, scale), "--against", saved("fp32.onnx", 1, scale)]
        return opfuse.json("compare", *words, "--device", "cpu", **options)["against"]

    assert (compare(8)["relation"], compare(8)["first_difference"]) == ("converted", None)
    first = compare(512, status=1)["first_difference"]
    assert (first["node"], first["error"]) == ("square", None)

    words = [saved("fp16.onnx", 10, 1e6), "--against", saved("fp32.onnx", 1, 1e6)]
    report = opfuse.json("compare", *words, "--device", "cpu", status=1)
    (output,) = report["against"]["outputs"]
    assert report["verdict"] == "mismatch"
    assert (output["cosine"]["min"], output["error"]["p99"]) == (0, None)


def test_labels_must_be_equal_unless_a_share_is_allowed(opfuse, tmp_path):
    for name, limit in (("a.onnx", 0), ("b.onnx", 1.5)):
        text = f"""g (float[4] x) => (float[4] y, bool[4] label) <float limit = {{{limit}}}>
            {{ y = Neg(x)  label = Greater(x, limit) }}"""
        save(parse(text), tmp_path, name)
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3, 4]))
    words = [
        "compare",
        "a.onnx",
        "--against",
        "b.onnx",
        "--input",
        "x=x.npy",
        "--min-cosine",
        "0.9",
    ]
    assert "equal elements is 0.75" in opfuse(*words, status=1, cwd=tmp_path).stdout
    opfuse(*words, "--min-top-1", "0.75", cwd=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samples", "samples"], "name it with --against"),
        (["--min-cosine", "0.9"], "name it with --against"),
        (["--against", "fp32.onnx", "--samples", "empty"], "holds no samples"),
        (["--against", "fp32.onnx", "--samples", "absent"], "cannot read 'absent'"),
        (["--against", "fp32.onnx", "--samples", "bad"], "the sample 'bad/2.npy': input 'x'"),
        (["--against", "fp32.onnx", "--min-cosine", "99"], "from 0 to 1"),
        (["--against", "fp32.onnx", "--max-error", "p42=1"], "relative, p50, p90, p99, max"),
        (
            ["--against", "fp32.onnx", "--samples", "samples", "--top-k", "10", "--min-top-k", "1"],
            "would check nothing",
        ),
        (
            ["--against", "fp32.onnx", "--samples", "samples", "--report", "samples/set_2.npy"],
            "would replace the input",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_refused(opfuse, model, samples, flags, message, tmp_path):
    for folder in ("empty", "bad"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "bad" / "1.npy", SAMPLES[0]["x"])
    np.save(tmp_path / "bad" / "2.npy", SAMPLES[0]["x"][:, :5])
    assert message in opfuse("compare", model, *flags, status=2, cwd=tmp_path).stderr
