"""What a file says of its sizes: placeholders, formulas, stale `value_info`, and sizes of 0."""

import itertools

import numpy as np
import onnx
import pytest

from graphs import count_operators, optimize, parse, save
from harness import assert_same_tensors, normal, run_onnxruntime

CPU = ("--device", "cpu")


def with_size_names(text, names):
    """The text format takes identifiers alone."""
    model = parse(text)
    for port in model.graph.input:
        for dim in port.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    return model


def output_shapes(opfuse, path, *sizes):
    flags = [part for size in sizes for part in ("--dim", size)]
    return [output["shape"] for output in opfuse.json("run", path, *CPU, *flags)["outputs"]]


@pytest.mark.parametrize("name", ["None", "-1", "unk", "Dynamic", "*"])
def test_placeholders_are_unrelated_sizes(opfuse, tmp_path, name):
    text = "g (float[p,p] x) => (float[?,?] y) { y = Transpose(x) }"
    path, x = save(with_size_names(text, {"p": name}), tmp_path), normal(2, 3)
    assert_same_tensors(opfuse.run(path, {"x": x}, *CPU), {"y": x.T})
    report = opfuse.json("run", path, *CPU, f"--dim={name}=4", "--dim", "x[1]=5")
    assert report["outputs"][0]["shape"] == [5, 4]


def decoder(folder, formula):
    text = """g (float[sequence] ids, float[past] cache, float[total] mask)
        => (float[?] y, float[?] z) { y = Neg(mask)  z = Concat <axis = 0> (cache, ids) }"""
    return save(with_size_names(text, {"total": formula}), folder)


@pytest.mark.parametrize(
    ("formula", "size"),
    [("past + sequence", 10), ("past+1", 8), ("2*(past - sequence)", 8), ("past//2 * sequence", 9)],
)
def test_a_formula_is_computed(opfuse, tmp_path, formula, size):
    shapes = output_shapes(opfuse, decoder(tmp_path, formula), "past=7", "sequence=3")
    assert shapes == [[size], [10]]


def test_a_formula_is_checked(opfuse, tmp_path):
    path = decoder(tmp_path, "past + sequence")
    flags = ("--shape", "ids=3", "--shape", "cache=7", "--shape", "mask=9")
    done = opfuse("run", path, *CPU, *flags, status=2)
    assert "'past + sequence' is 9, expected 10 with 'past' = 7 and 'sequence' = 3" in done.stderr
    negative = decoder(tmp_path, "sequence - past")
    assert "is no size" in opfuse("run", negative, *CPU, *flags[:4], status=2).stderr


def test_a_formula_with_an_examples_size_yields_to_the_input(opfuse, tmp_path):
    inputs = {"ids": normal(3), "cache": normal(7), "mask": normal(10)}
    assert opfuse.run(decoder(tmp_path, "past + 1"), inputs, *CPU)["y"].shape == (10,)


def test_a_name_with_a_hyphen_is_a_name(opfuse, tmp_path):
    path = decoder(tmp_path, "mask-length")
    assert output_shapes(opfuse, path, "past=7", "sequence=3", "mask-length=2") == [[2], [10]]


def test_a_stale_rank_is_not_believed(opfuse, tmp_path):
    model = parse("""g (float[n,3] x) => (int64[?] y) <float[3] s, float[3] r> {
        s = Squeeze(x)  r = Relu(s)  y = Shape(r) }""")
    opfuse("optimize", save(model, tmp_path), "-o", tmp_path / "out.onnx")
    outputs = run_onnxruntime(tmp_path / "out.onnx", {"x": normal(2, 3)})
    assert_same_tensors(outputs, {"y": np.int64([2, 3])})


@pytest.mark.parametrize(
    ("given", "stated", "believed"),
    [("n,3", "1,3", [0, 0]), ("n,3", "n,3", [0, 3]), ("2,3", "2,3", [2, 3])],
)
def test_the_stated_sizes_of_a_custom_operator(opfuse, tmp_path, given, stated, believed):
    text = f"""g (float[{given}] x) => (float[?,?] y) <float[{stated}] a> {{
        a = my.Op(x)  y = Neg(a) }}"""
    optimized = optimize(opfuse, save(parse(text, domains=', "my": 1'), tmp_path), tmp_path)
    (info,) = onnx.load(optimized).graph.value_info
    assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == believed


def test_an_overridable_shape_is_not_believed(opfuse, tmp_path):
    model = parse("""g (float[6] x, int64[2] to) => (int64[2] y) <int64[2] to = {2, 3}> {
        r = Reshape(x, to)  y = Shape(r) }""")
    optimized, to = optimize(opfuse, save(model, tmp_path), tmp_path), np.int64([3, 2])
    assert_same_tensors(run_onnxruntime(optimized, {"x": normal(6), "to": to}), {"y": to})


def test_windows_are_counted_right_on_a_kept_pool(opfuse, tmp_path):
    model = parse("""g (float[1,1,h,5] x) => (int64[1] y) {
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1],
            ceil_mode = 1> (x)
        y = Shape <start = 3> (p) }""")
    optimized = optimize(opfuse, save(model, tmp_path), tmp_path)
    assert_same_tensors(run_onnxruntime(optimized, {"x": normal(1, 1, 5, 5)}), {"y": np.int64([3])})


MISINFERRED = {
    "free width of values": (
        "float[1,3,w] q, float[1,5,w] k, float[1,5,w] v",
        "Attention <q_num_heads = 2, kv_num_heads = 2> (q, k, v)",
        {"q": (1, 3, 8), "k": (1, 5, 8), "v": (1, 5, 8)},
        (1, 3, 8),
    ),
    "ellipsis that broadcasts": (
        "float[1,4] a, float[n,4] b",
        'Einsum <equation = "...i,...i->..."> (a, b)',
        {"a": (1, 4), "b": (3, 4)},
        (3,),
    ),
    "output padding within SAME": (
        "float[1,1,3] x, float[1,1,3] w",
        'ConvTranspose <auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]> (x, w)',
        {"x": (1, 1, 3), "w": (1, 1, 3)},
        (1, 1, 6),
    ),
}


@pytest.mark.parametrize("measured", ["r", "chosen"])
@pytest.mark.parametrize("case", MISINFERRED)
def test_sizes_that_onnx_infers_wrongly_are_not_folded(opfuse, tmp_path, case, measured):
    declared, node, shapes, expected = MISINFERRED[case]
    branch = f"g () => (float[{','.join('?' * len(expected))}] t)"
    text = f"""g (bool c, {declared}) => (int64[?] y) {{ r = {node}
        chosen = If(c) <then_branch = {branch} {{ t = Relu(r) }},
                        else_branch = {branch} {{ t = Abs(r) }}>
        y = Shape({measured}) }}"""
    opset = 23 if "Attention" in node else 17
    optimized = optimize(opfuse, save(parse(text, opset), tmp_path), tmp_path)
    inputs = {"c": np.array(True), **{name: normal(*shape) for name, shape in shapes.items()}}
    # ONNX Runtime believes the same inference, and cannot run the If.
    assert_same_tensors(opfuse.run(optimized, inputs, *CPU), {"y": np.int64(expected)})


@pytest.mark.parametrize("length", ["3", "m"])
def test_the_scores_of_a_kept_attention_have_all_its_keys(opfuse, tmp_path, length):
    text = f"""g (float[1,3,w] q, float[1,{length},w] k, float[1,2,p,d] past) => (int64[1] y) {{
        r, keys, values, scores = Attention <q_num_heads = 2, kv_num_heads = 2>
            (q, k, k, "", past, past)
        y = Shape <start = 3> (scores) }}"""
    optimized = optimize(opfuse, save(parse(text, 23), tmp_path), tmp_path)
    inputs = {"q": normal(1, 3, 8), "k": normal(1, 3, 8), "past": normal(1, 2, 2, 4)}
    assert_same_tensors(run_onnxruntime(optimized, inputs), {"y": np.int64([5])})


@pytest.mark.parametrize(
    ("opset", "rank", "nodes"),
    [
        (11, 2, "y = Flatten <axis = 1> (x)"),
        (11, 2, "u = Unsqueeze <axes = [1]> (x)  y = Flatten <axis = 3> (u)"),
        (11, 4, "s = Squeeze <axes = [2]> (x)  y = Unsqueeze <axes = [0]> (s)"),
        (11, 3, "f = Flatten <axis = 1> (x)  y = Unsqueeze <axes = [0]> (f)"),
        (11, 4, "f = Flatten <axis = 2> (x)  y = Unsqueeze <axes = [0, 2]> (f)"),
        (18, 3, "f = Flatten <axis = 1> (x)  y = Unsqueeze(f, one)"),
        (18, 4, "s = Shape(x)  to = Gather(s, order)  y = Reshape <allowzero = 1> (x, to)"),
    ],
)
def test_a_reshape_takes_empty_tensors(opfuse, tmp_path, opset, rank, nodes):
    text = f"""g (float[a,b,1,2] x) => (float[{",".join("?" * rank)}] y)
        <int64[1] one = {{1}}, int64[4] order = {{3, 1, 2, 0}}> {{ {nodes} }}"""
    path = save(parse(text, opset), tmp_path)
    optimized = optimize(opfuse, path, tmp_path)
    for a, b in itertools.product([0, 3], [0, 4]):
        inputs = {"x": normal(a, b, 1, 2)}
        assert_same_tensors(run_onnxruntime(optimized, inputs), run_onnxruntime(path, inputs))


@pytest.mark.parametrize("last", ["2", "n"])
def test_an_old_reshape_to_a_size_of_zero(opfuse, tmp_path, last):
    text = f"g (float[3,0,{last}] x) => (float[?,?] y) {{ f = Flatten <axis = 2> (x)  y = Neg(f) }}"
    optimized = optimize(opfuse, save(parse(text, 7), tmp_path), tmp_path)
    assert run_onnxruntime(optimized, {"x": normal(3, 0, 2)})["y"].shape == (0, 2)


def test_a_reshape_that_never_took_an_empty_batch_needs_no_arithmetic(opfuse, tmp_path):
    model = parse("""g (float[n,h,w,4] x) => (float[?,?,?] y) <int64[2] rest = {-1, 4}> {
        n = Shape <end = 1> (x)  to = Concat <axis = 0> (n, rest)  y = Reshape(x, to) }""")
    optimized = optimize(opfuse, save(model, tmp_path), tmp_path)
    assert count_operators(onnx.load(optimized)) == {"Reshape": 1}
