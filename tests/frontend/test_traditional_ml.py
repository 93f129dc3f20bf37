"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import pytest

from graphs import parse, save
from harness import assert_same_tensors, run_onnxruntime

X = np.float32([[1, -4, 2], [0, 0, 0], [-3, -1, -2], [0.5, 7, 0]])
ML = "ai.onnx.ml"


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("float", f"y = {ML}.Scaler <offset = [1.0], scale = [0.5]> (x)"),
        (
            "float",
            f"""i = Cast <to = 7> (x)
            y = {ML}.Scaler <offset = [0.5, 1.0, 2.0], scale = [2.0, 0.1, -1.0]> (i)""",
        ),
        ("float", f"y = {ML}.ArrayFeatureExtractor(x, picks)"),
        ("int64", f"y = {ML}.ArrayFeatureExtractor(labels, picks)"),
        ("float", f"y = {ML}.Binarizer <threshold = 0.5> (x)"),
        ("float", f"y = {ML}.Imputer <imputed_value_floats = [7.0, 8.0, 9.0]> (x)"),
        (
            "float",
            f"""r = Sqrt(x)
            y = {ML}.Imputer <imputed_value_floats = [7.0], replaced_value_float = nan> (r)""",
        ),
        (
            "int64",
            f"""i = Cast <to = 7> (x)
            y = {ML}.Imputer <imputed_value_int64s = [9], replaced_value_int64 = 2> (i)""",
        ),
        *(("float", f'y = {ML}.Normalizer <norm = "{norm}"> (x)') for norm in ["MAX", "L1", "L2"]),
        (
            "float",
            f"""y = {ML}.LinearRegressor <targets = 2, intercepts = [1.0, -1.0],
                coefficients = [1.0, 2.0, 3.0, 0.5, 0.0, -1.0]> (x)""",
        ),
    ],
)
def test_operator(opfuse, device, tmp_path, dtype, nodes):
    text = f"""g (float[n,3] x) => ({dtype}[?,?] y)
        <int64[2,2] picks = {{2, 0, 0, 1}}, int64[3] labels = {{10, 20, 30}}> {{ {nodes} }}"""
    path = save(parse(text, domains=f', "{ML}" : 1'), tmp_path)
    expected = run_onnxruntime(path, {"x": X})
    assert_same_tensors(opfuse.run(path, {"x": X}, "--device", device), expected)
    opfuse("optimize", path, "-o", tmp_path / "out.onnx")
    assert_same_tensors(run_onnxruntime(tmp_path / "out.onnx", {"x": X}), expected)


def test_a_misspelled_attribute_is_named(opfuse, tmp_path):
    text = f"g (float[2] x) => (float[2] y) {{ y = {ML}.Scaler <ofset = [1.0]> (x) }}"
    path = save(parse(text, domains=f', "{ML}" : 1'), tmp_path)
    assert "ofset" in opfuse("run", path, "--device", "cpu", status=2).stderr
