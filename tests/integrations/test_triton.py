"""The Triton backend, in a real server on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from harness import assert_same_tensors, normal, run_onnxruntime

PACKAGES = os.environ.get("OPFUSE_TRITON_PACKAGES")
if not PACKAGES:
    pytest.skip("OPFUSE_TRITON_PACKAGES names no folder with Triton", allow_module_level=True)
sys.path.append(PACKAGES)

import tritonclient.grpc as triton  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402


def model_of(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')


# Each reply tells the size of the batch that it was in.
LOOK_UP = model_of("""g (int64[batch,seq] ids, float[batch] scale)
    => (float[batch,seq] y, int64[batch] size)
    <float[4] table = {1, 2, 4, 8}, int64[1] last = {1}> {
    found = Gather(table, ids)
    column = Unsqueeze(scale, last)
    y = Mul(found, column)
    rows = Shape <end = 1> (ids)
    size = Expand(rows, rows)
}""")
# Its rows are not independent.
COLUMNS = model_of("""g (float[n,3] x, float scale) => (float[n,3] y, float sum, int64[2,m] at) {
    scaled = Mul(x, scale)
    y = Softmax <axis = 0> (scaled)
    sum = ReduceSum <keepdims = 0> (x)
    positive = Relu(x)
    at = NonZero(positive)
}""")
POSITIVES = model_of("""g (float[n] x) => (float[m] y) <float zero = {0}> {
    keep = Greater(x, zero)
    y = Compress(x, keep)
}""")
DEFAULT = model_of("g (float[2] x, float[2] b = {1, 2}) => (float[2] y) { y = Add(x, b) }")
TYPES = {
    "bool": np.bool_,
    **{name: np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "float16": np.float16,
    "float": np.float32,
    "double": np.float64,
}
ECHO = model_of(
    "g ({}) => ({}) {{ {} }}".format(
        ", ".join(f"{name}[3] x_{name}" for name in TYPES),
        ", ".join(f"{name}[3] y_{name}" for name in TYPES),
        " ".join(f"y_{name} = Identity(x_{name})" for name in TYPES),
    )
)
# The batcher waits until it has exactly 8 rows.
EIGHT_ROWS = """max_batch_size: 8
    dynamic_batching { preferred_batch_size: 8 max_queue_delay_microseconds: 60000000 }"""


def parameter(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}'


# A model, the rest of its config, and its number of instances.
SERVED = {
    "completed": (LOOK_UP, "max_batch_size: 16", 2),
    "waiting": (LOOK_UP, EIGHT_ROWS, 1),
    "ragged": (
        LOOK_UP,
        EIGHT_ROWS
        + """ input { name: "ids" data_type: TYPE_INT64 dims: -1 allow_ragged_batch: true }
            input { name: "scale" data_type: TYPE_FP32 dims: 1 reshape {} }""",
        1,
    ),
    "ranged": (LOOK_UP, "max_batch_size: 4 " + parameter("dim", "batch=1:2:4 seq=1:2:3"), 1),
    "planned": (None, "max_batch_size: 4", 1),
    "columns": (COLUMNS, "", 1),
    "default": (DEFAULT, 'input { name: "x" data_type: TYPE_FP32 dims: 2 }', 1),
    "echo": (ECHO, "", 1),
    "unbatchable": (POSITIVES, "max_batch_size: 4", 1),
}
# A model, the rest of its config, and why it does not load.
REFUSED = {
    "fixed": (DEFAULT, "max_batch_size: 4", "needs a free first axis, and 'x' has none"),
    "name": (DEFAULT, 'input { name: "z" data_type: TYPE_FP32 dims: 2 }', "has no input 'z'"),
    "type": (DEFAULT, 'output { name: "y" data_type: TYPE_FP16 dims: 2 }', '"TYPE_FP32" in the'),
    "dims": (DEFAULT, 'input { name: "x" data_type: TYPE_FP32 dims: 3 }', "[2] in the model"),
    "option": (DEFAULT, parameter("precision", "fp4"), "precision 'fp4': expected one of"),
    "device": (DEFAULT, parameter("device", "cpu"), "instance_group chooses the device"),
    "empty": (None, "", "has neither model.plan nor model.onnx"),
}


def add_model(repository, name, model, config, kind, count):
    (repository / name / "1").mkdir(parents=True)
    if model is not None:
        onnx.save(model, repository / name / "1" / "model.onnx")
    instances = f"instance_group {{ kind: {kind} count: {count} }}"
    (repository / name / "config.pbtxt").write_text(f'backend: "opfuse" {instances} {config}')


@contextlib.contextmanager
def serving(repository, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        Path(PACKAGES) / "pytriton" / "tritonserver" / "bin" / "tritonserver",
        f"--backend-directory={Path(opfuse.__file__).parent / 'backends'}",
        f"--model-repository={repository}",
        *("--model-control-mode=explicit", "--allow-http=false", "--allow-metrics=false"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
    ]
    options = [("grpc.enable_http_proxy", 0)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while "Started GRPCInferenceService" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            with triton.InferenceServerClient(f"127.0.0.1:{port}", channel_args=options) as client:
                yield client
            server.terminate()
            assert server.wait(120) == 0, log.read_text()
        finally:
            server.kill()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def client(request, why_no_gpu, tmp_path_factory):
    if request.param == "cuda" and why_no_gpu:
        pytest.skip(f"no GPU: {why_no_gpu}")
    repository = tmp_path_factory.mktemp("repository")
    kind = "KIND_CPU" if request.param == "cpu" else "KIND_GPU"
    for name, (model, config, count) in SERVED.items():
        add_model(repository, name, model, config, kind, count)
    for name, (model, config, _) in REFUSED.items():
        add_model(repository, name, model, config, kind, 1)
    plan, sizes = (
        repository / "planned" / "1" / "model.plan",
        {"batch": (1, 2, 4), "seq": (1, 2, 3)},
    )
    opfuse.write_plan(LOOK_UP, plan, device=request.param, dim=sizes)
    with serving(repository, tmp_path_factory.mktemp("server") / "log") as client:
        for name in SERVED:
            client.load_model(name)
        yield client


def infer(client, name, inputs, outputs=()):
    tensors = [
        triton.InferInput(port, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for port, x in inputs.items()
    ]
    wanted = [triton.InferRequestedOutput(port) for port in outputs]
    result = client.infer(name, tensors, outputs=wanted, client_timeout=120)
    return {port.name: result.as_numpy(port.name) for port in result.get_response().outputs}


def look_up(client, name, ids):
    """The size of the batch that gave the right result, or else the server's error."""
    ids = np.array(ids, np.int64)
    scale = (1 + ids.sum(1, keepdims=True) + np.arange(len(ids))[:, None]).astype(np.float32)
    try:
        outputs = infer(client, name, {"ids": ids, "scale": scale})
    except InferenceServerException as error:
        return str(error)
    assert_same_tensors({"y": outputs["y"]}, {"y": 2 ** ids.astype(np.float32) * scale})
    assert outputs["size"].shape == (len(ids), 1)
    return outputs["size"][0, 0]


def look_up_at_once(client, name, requests):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda ids: look_up(client, name, ids), requests))


def ports_of(config):
    return {port.name: list(port.dims) for port in [*config.input, *config.output]}


def test_the_config_completes_itself_but_batches_only_if_asked(client):
    config = client.get_model_config("completed").config
    assert ports_of(config) == {"ids": [-1], "scale": [1], "y": [-1], "size": [1]}
    assert config.HasField("dynamic_batching")
    assert [port.allow_ragged_batch for port in config.input] == [True, False]
    config = client.get_model_config("columns").config
    assert ports_of(config) == {"x": [-1, 3], "scale": [1], "y": [-1, 3], "sum": [1], "at": [2, -1]}
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)


def test_requests_join_into_one_batch(client):
    requests = [[[0, 1]], [[1, 2], [2, 3], [3, 0]], [[3, 3]], [[2, 0], [0, 0], [1, 3]]]
    assert look_up_at_once(client, "waiting", requests) == [8] * 4


def test_a_bad_request_fails_alone(client):
    requests = [[[i % 4, i // 4]] for i in range(8)]
    requests[5] = [[0, 9]]
    replies = look_up_at_once(client, "waiting", requests)
    assert "INVALID_ARGUMENT" in replies[5]
    assert "out of range" in replies.pop(5)
    assert sorted(replies) == [1, 2, 2, 4, 4, 4, 4]


def test_a_ragged_batch_runs_by_length(client):
    requests = [[[1, 2, 3][:length]] for length in (1, 2, 3, 1, 2, 1, 1, 2)]
    assert look_up_at_once(client, "ragged", requests) == [4, 3, 1, 4, 3, 4, 4, 3]


def test_many_clients_of_mixed_shapes_get_their_own_replies(client):
    rng = np.random.default_rng(0)
    requests = [rng.integers(0, 4, rng.integers(1, 4, 2)) for _ in range(400)]
    bad = range(7, len(requests), 50)
    for i in bad:
        requests[i][0, 0] = 4
    replies = look_up_at_once(client, "completed", requests)
    assert [i for i, reply in enumerate(replies) if isinstance(reply, str)] == list(bad)


@pytest.mark.parametrize("name", ["ranged", "planned"])
def test_ranges_come_from_parameters_or_from_a_plan(client, name):
    assert look_up(client, name, [[0, 1, 2]] * 4) == 4
    assert "outside its range" in look_up(client, name, [[0, 1, 2, 3]])


@pytest.mark.parametrize("x", [normal(5, 3), -np.ones((1, 3), np.float32)], ids=["some", "none"])
def test_scalars_and_sizes_from_data(client, x):
    scale = np.array(2, np.float32)
    expected = run_onnxruntime(COLUMNS, {"x": x, "scale": scale})
    expected["sum"] = expected["sum"].reshape(1)
    inputs = {"x": x, "scale": scale.reshape(1)}
    assert_same_tensors(infer(client, "columns", inputs), expected)
    assert list(infer(client, "columns", inputs, ["sum"])) == ["sum"]


def test_an_input_that_the_config_leaves_out_has_its_default(client):
    assert infer(client, "default", {"x": np.ones(2, np.float32)})["y"].tolist() == [2, 3]


def test_every_element_type_passes(client):
    arrays = {name: np.array([0, 1, 100]).astype(dtype) for name, dtype in TYPES.items()}
    outputs = infer(client, "echo", {f"x_{name}": x for name, x in arrays.items()})
    assert_same_tensors(outputs, {f"y_{name}": x for name, x in arrays.items()})


def test_an_output_without_the_batch_is_an_error(client):
    with pytest.raises(InferenceServerException, match="'y' has no row for each row"):
        infer(client, "unbatchable", {"x": np.array([[1], [-1]], np.float32)})


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_config_names_its_fault(client, name):
    with pytest.raises(InferenceServerException) as raised:
        client.load_model(name)
    assert REFUSED[name][2] in str(raised.value)


def test_a_model_is_unloaded_and_loaded_again(client):
    client.unload_model("completed")
    client.load_model("completed")
    assert look_up(client, "completed", [[3]]) == 1
