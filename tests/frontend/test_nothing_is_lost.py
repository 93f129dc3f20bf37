"""What `optimize` must carry over from its input, and the depth of graph that it must bear."""

import resource

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, run_onnxruntime

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def optimized(opfuse, model, folder, *flags):
    return onnx.load(optimize(opfuse, save(model, folder), folder, *flags))


def assert_same_results(before, after, inputs):
    assert_same_tensors(run_onnxruntime(after, inputs), run_onnxruntime(before, inputs))


def test_inputs_and_outputs(opfuse, tmp_path):
    model = parse("""
g (int32[?] unused, float[batch,4] x)
    => (float[batch,4] z, float[batch,4] x, float[batch,4] twin, float[batch,4] same, float one,
        int64[2] shape, float[batch,4] opfuse_value_0) <float one = {1}> {
  z = Relu(x)
  twin = Relu(x)
  same = Mul(x, one)
  shape = Shape(z)
  opfuse_value_0 = Exp(z)
}""")
    model.graph.input[1].doc_string = "the image"
    model.graph.input[1].type.denotation = "TENSOR"
    after = optimized(opfuse, model, tmp_path)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    assert_same_results(model, after, {"x": X, "unused": np.zeros(1, np.int32)})


def test_overridable_initializers(opfuse, tmp_path):
    model = parse("""
g (float[2,4] x, float scale, float spare) => (float[2,4] y)
    <float scale = {1}, float spare = {7}> {
  y = Mul(x, scale)
}""")
    after = optimized(opfuse, model, tmp_path)
    assert after.graph.input == model.graph.input
    assert {t.name: numpy_helper.to_array(t) for t in after.graph.initializer} == {
        "scale": 1,
        "spare": 7,
    }
    assert_same_results(model, after, {"x": X, "scale": np.array(3, np.float32)})


def test_metadata(opfuse, tmp_path):
    model = parse("g (float[2,4] x) => (float[2,4] y) <float c = {3}> { y = Mul(x, c) }", 21, 10)
    model.MergeFrom(
        onnx.ModelProto(
            producer_name="maker", producer_version="2", domain="org.example", model_version=5
        )
    )
    model.graph.node[0].name = "scale"
    model.graph.node[0].ClearField("domain")
    for part in [model, model.graph, model.graph.node[0], model.graph.initializer[0]]:
        part.doc_string = "about"
        part.metadata_props.add(key="owner", value="someone")
    after = optimized(opfuse, model, tmp_path)
    model.graph.initializer[0].ClearField("float_data")
    after.graph.initializer[0].ClearField("raw_data")
    assert after == model


def test_unknown_operators_and_what_they_read(opfuse, tmp_path):
    model = parse(
        """
g (float[2,4] x, string[2] words) => (float[2,4] y, string[2] same) <float one = {1}> {
  a = Mul(x, one)
  b, "" = custom.Mystery<level=3, inner = h () => (float[2,4] t) { t = Neg(a) }>("", a, words)
  c = custom.Mystery<level=3>(a)
  d = custom.Mystery<level=3>(a)
  y = Sum(b, c, d)
  same = Identity(words)
}""",
        domains=', "custom" : 2',
    )
    after = optimized(opfuse, model, tmp_path, "--inline")
    assert after.opset_import == model.opset_import
    kept = [node for node in after.graph.node if node.domain == "custom"]
    model.graph.node[1].attribute[1].g.node[0].input[0] = "x"
    assert [node.attribute for node in kept] == [node.attribute for node in model.graph.node[1:4]]
    assert (kept[0].input, kept[0].output) == (["", "x", "words"], ["b", ""])


def test_random_operators_are_not_merged(opfuse, tmp_path):
    model = parse("""
g (float[2,4] x) => (float[2,4] y) <float[2,4] p = {0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5}> {
  a = Bernoulli(p)
  b = Bernoulli(p)
  y = Sum(x, a, b)
}""")
    assert count_operators(optimized(opfuse, model, tmp_path))["Bernoulli"] == 2


def test_equal_outputs_of_unknown_rank_keep_their_names(opfuse, tmp_path):
    model = parse("""
g (float[n,2] x) => (float[?,?] a, float[?,?] b, float[?,?] c) {
  a = Squeeze(x)
  b = Squeeze(x)
  c = Squeeze(x)
}""")
    once = onnx.load(optimize(opfuse, save(model, tmp_path), tmp_path))
    assert [(node.op_type, *node.input, *node.output) for node in once.graph.node] == [
        ("Squeeze", "x", "a"),
        ("Identity", "a", "b"),
        ("Identity", "a", "c"),
    ]


def test_values_that_subgraphs_read(opfuse, tmp_path):
    model = parse("""
g (float[batch,4] x, bool c) => (float[batch,4] y) <float one = {1}, float two = {2}> {
  gone = Mul(x, one)
  folded = Add(one, two)
  shape = Shape(x)
  y = If(c) <then_branch = a () => (float[batch,4] t) { t = Add(gone, folded) },
             else_branch = b () => (float[batch,4] u) { u = Expand(two, shape) }>
}""")
    after = optimized(opfuse, model, tmp_path)
    assert count_operators(after) == {"Shape": 1, "If": 1}
    for condition in [True, False]:
        assert_same_results(model, after, {"x": X, "c": np.array(condition)})


def test_local_functions(opfuse, tmp_path):
    model = parse(
        """
g (float[2,4] x) => (float[2,4] y) { a = local.Leak<slope=0.5>(x)  y = local.Leak<slope=0.25>(a) }
<domain: "local", opset_import: ["" : 18]>
Leak <slope> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }""",
        domains=', "local" : 1',
    )
    assert_same_results(model, optimized(opfuse, model, tmp_path), {"x": X})


@pytest.mark.parametrize(
    ("opset", "ir_version"), [(7, 3), (8, 3), (9, 4), (10, 5), (11, 6), (12, 7)]
)
def test_old_versions(opfuse, tmp_path, opset, ir_version):
    constants = "float[4,2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float c = {3}, int64[1] first = {0}"
    listed = ", float[4,2] w, float c, int64[1] first" if ir_version < 4 else ""
    text = f"""
g (float[batch,4] x{listed}) => (float[batch,2,1] y, float[batch,batch] z) <{constants}> {{
  product = MatMul(x, w)
  scaled = Mul(product, c)
  y = Unsqueeze<axes=[2]>(scaled)
  shape = Shape(x)
  batch = Gather(shape, first)
  square = Concat<axis=0>(batch, batch)
  z = {"Expand(c, square)" if opset >= 8 else "Reshape(scaled, square)"}
}}"""
    model = parse(text, opset, ir_version)
    after = optimized(opfuse, model, tmp_path)
    assert (after.ir_version, after.opset_import) == (ir_version, model.opset_import)
    assert count_operators(after)["Gemm"] == 1
    assert_same_results(model, after, {"x": X})


def save_with_external_data(folder):
    model = parse("g (float[2,4] x) => (float[2,512] y) { p = MatMul(x, w)  y = Add(p, b) }")
    weight = np.random.default_rng(0).normal(size=(4, 512)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    bias = numpy_helper.from_array(weight[0])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=bias))
    expected = run_onnxruntime(model, {"x": X})
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", convert_attribute=True)
    return path, expected


def test_external_data_moves_with_the_model(opfuse, tmp_path):
    path, expected = save_with_external_data(tmp_path / "source")
    result = optimize(opfuse, path, tmp_path)
    (path.parent / "weights").unlink()
    assert result.stat().st_size < 1024
    assert_same_tensors(run_onnxruntime(result, {"x": X}), expected)


def test_external_data_in_a_cache_of_links(opfuse, tmp_path):
    path, expected = save_with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(file.with_name(str(number))))
    linked = tmp_path / "snapshot" / path.name
    assert_same_tensors(opfuse.run(linked, {"x": X}, "--device", "cpu"), expected)


def test_a_deep_chain_needs_no_deep_stack(opfuse, tmp_path):
    count = 5000
    operators = ["Sin", "Abs", "Neg", "Tanh"]
    nodes = [helper.make_node(operators[i % 4], [f"v{i}"], [f"v{i + 1}"]) for i in range(count)]
    ports = [[helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, [2])] for i in (0, count)]
    model = parse("g () => () {}")
    model.graph.CopyFrom(helper.make_graph(nodes[::-1], "g", *ports))

    def limit_stack():
        resource.setrlimit(resource.RLIMIT_STACK, (256 << 10, 256 << 10))

    result = tmp_path / "optimized.onnx"
    opfuse("optimize", save(model, tmp_path), "-o", result, preexec_fn=limit_stack)
    assert count_operators(onnx.load(result)).total() == count
