"""Small models in ONNX's text form, and what the tests ask of an optimized file."""

from collections import Counter

import onnx
import onnx.parser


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
