"""Small models in ONNX's text form, and what the tests ask of an optimized file."""

from collections import Counter

import onnx
import onnx.parser
from onnx import helper, numpy_helper


def parse(text, opset=18, ir_version=9, domains=""):
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{domains}]>'
    return onnx.parser.parse_model(header + text)


def save(model, folder, name="model.onnx"):
    path = folder / name
    onnx.save(model, path)
    return path


def count_operators(model):
    """Of the main graph and of the functions that `optimize` wrote, without the calls of those."""
    nodes = [*model.graph.node, *(node for f in model.functions for node in f.node)]
    return Counter(node.op_type for node in nodes if node.domain != "opfuse.fused")


def optimize(opfuse, path, folder, *flags, again=()):
    """Returns the path of a file that passes the checker, and that a second run leaves alone."""
    once, twice = folder / "once" / "optimized.onnx", folder / "twice" / "optimized.onnx"
    for source, target in [(path, once), (once, twice)]:
        target.parent.mkdir(exist_ok=True)
        opfuse("optimize", source, "-o", target, *(flags if source is path else again))
    onnx.checker.check_model(once, full_check=True)
    for file in once.parent.iterdir():
        same = file.read_bytes() == (twice.parent / file.name).read_bytes()
        assert same, f"a second run changes {file}"
    return once


def model_from_nodes(nodes, inputs, constants=None, opset=21):
    """The inputs have the types of these arrays. The outputs are the values that no node reads."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    read = {"", *(name for node in nodes for name in node.input)}
    results = [name for node in nodes for name in node.output if name not in read]
    tensors = [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()]
    outputs = list(map(helper.make_empty_tensor_value_info, results))
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "graph", ports, outputs, tensors)
    model = helper.make_model(graph, opset_imports=imports, ir_version=10 if opset < 23 else 13)
    return onnx.shape_inference.infer_shapes(model)
