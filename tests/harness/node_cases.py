"""The node tests of the installed onnx package, and what opfuse must make of each."""

import functools
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from c_api import UNSUPPORTED, LibraryError, Model
from harness import assert_same_tensors, read_tensors, run_onnxruntime

TYPES = {
    getattr(TensorProto, name)
    for name in ["DOUBLE", "FLOAT", "FLOAT16", "BFLOAT16", "BOOL"]
    + [f"FLOAT{form}" for form in ("8E4M3FN", "8E4M3FNUZ", "8E5M2", "8E5M2FNUZ", "8E8M0", "4E2M1")]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16, 32, 64)]
}

# Cases that may be refused although their types are supported, by the start of their names.
REFUSED = {
    "they train": ["adagrad", "adam", "momentum", "nesterov_momentum"],
    "they are not of the standard domain": ["ai_onnx_ml", "flexattention"],
    "they decode images or count words": ["image_decoder", "tfidfvectorizer"],
    "their opset is older than 7": ["not_"],
}

# Cases of onnx 1.21 whose expected values ONNX has since corrected. opfuse follows the correction.
CORRECTED = {
    "softcap now precedes the mask, and the output modes 1 and 2 have changed places": [
        "attention_3d_with_past_and_present_qk_matmul_bias",
        "attention_3d_with_past_and_present_qk_matmul_softcap",
        "attention_4d_with_past_and_present_qk_matmul_bias",
        "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask",
        "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
        "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask",
        "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal",
        "attention_4d_with_qk_matmul_bias",
        "attention_4d_with_qk_matmul_softcap",
    ],
    "the result now saturates, where it wrapped": [
        "qlinearmatmul_2D_int8_float16",
        "qlinearmatmul_2D_int8_float32",
        "qlinearmatmul_3D_int8_float16",
        "qlinearmatmul_3D_int8_float32",
    ],
}

# Cases in which PyTorch and ONNX Runtime agree against ONNX's reference. They are checked against
# ONNX Runtime, and do not count as passed.
OUTVOTED = {
    "`align_corners` aligns the corners of the result, whatever the scale": [
        "resize_downsample_scales_cubic_align_corners",
        "resize_downsample_scales_linear_align_corners",
    ],
    "the indices count in `output_shape`": ["maxunpool_export_with_output_shape"],
}

# Cases whose expected values hold more rounding error than their own tolerance allows. They are
# checked to the absolute tolerance given here, and do not count as passed.
NOISY = {
    # A transform in fp32 left 1.9e-7 where the result is zero.
    "dft_inverse": 1e-6,
    "dft_inverse_opset19": 1e-6,
    # In onnx 1.23. Every step was rounded to fp16, whose values below 1 lie 4.9e-4 apart.
    "attention_4d_causal_fp16": 5e-4,
    "attention_4d_causal_fp16_expanded": 5e-4,
}
if not onnx.__version__.startswith("1.21."):
    NOISY["attention_4d_fp16"] = 5e-4  # Likewise: some lie 1.4 units from the fp64 result.


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        return sorted(collect_testcases(None), key=lambda case: case.name)


def has_supported_types(case):
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.tensor_type.elem_type in TYPES for port in ports)


def name_of(case):
    return case.name.removeprefix("test_")


def why_refused(case):
    """None for a case that must run."""
    if not has_supported_types(case):
        return "they have strings, sequences or optionals"
    reasons = (why for why, names in REFUSED.items() if name_of(case).startswith(tuple(names)))
    return next(reasons, None)


def is_corrected(case):
    listed = any(name_of(case) in names for names in CORRECTED.values())
    return listed and onnx.__version__.startswith("1.21.")


def is_outvoted(case):
    return any(name_of(case) in names for names in OUTVOTED.values())


def is_drawn(case):
    """Whether its expected values are one generator's random numbers. Only the types must match."""
    name = name_of(case)
    return name.startswith(("bernoulli", "training_dropout")) and "zero_ratio" not in name


def must_pass(case):
    doubtful = is_drawn(case) or is_corrected(case) or is_outvoted(case) or name_of(case) in NOISY
    return not (why_refused(case) or doubtful)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def write_case(case, folder):
    """Writes the model and those of its inputs that are tensors."""
    folder.mkdir()
    onnx.save(case.model, folder / "model.onnx")
    inputs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    for index, (port, value) in enumerate(inputs):
        if port.type.HasField("tensor_type"):
            tensor = numpy_helper.from_array(as_array(value), port.name)
            onnx.save_tensor(tensor, folder / f"input_{index}.pb")
    return folder / "model.onnx"


def assert_expected(case, outputs):
    names = [port.name for port in case.model.graph.output]
    expected = dict(zip(names, map(as_array, case.data_sets[0][1]), strict=True))
    if re.match(r"cast(like)?_FLOAT(16)?_to_U?INT[24]", name_of(case)):
        # ONNX's published data wraps. The case is built with the installed ml_dtypes, whose newer
        # versions wrap only integers, and give 0 for a float that is out of range.
        whole = as_array(case.data_sets[0][0][0]).astype(np.int64)
        expected = {name: whole.astype(array.dtype) for name, array in expected.items()}
    # ONNX's own runner allows bfloat16 two units in the last place.
    coarse = any(array.dtype.name == "bfloat16" for array in expected.values())
    rtol = max(case.rtol, 2**-6) if coarse else case.rtol
    assert_same_tensors(outputs, expected, rtol, NOISY.get(name_of(case), case.atol))


def passes(case, path, device):
    """Runs a case beside its inputs. Raises unless it is right, corrected or properly refused."""
    with tempfile.TemporaryDirectory(dir=path.parent) as results:
        try:
            with Model(path, device=device, tune=False) as model:
                model.run(path.parent, results)
        except LibraryError as error:
            if not why_refused(case) or error.code != UNSUPPORTED:
                raise
            return False
        outputs = read_tensors(Path(results), "output")
    if is_corrected(case):
        return False
    if is_drawn(case):
        expected = map(as_array, case.data_sets[0][1])
        assert [(y.dtype, y.shape) for y in outputs.values()] == [
            (y.dtype, y.shape) for y in expected
        ]
        return False
    if is_outvoted(case):
        inputs = read_tensors(path.parent, "input")
        assert_same_tensors(outputs, run_onnxruntime(case.model, inputs))
        return False
    assert_expected(case, outputs)
    return name_of(case) not in NOISY
