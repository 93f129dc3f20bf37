"""The generators leave out no operator that opfuse runs, and none of its attributes."""

import itertools

import onnx
from onnx import TensorProto, helper

from c_api import LibraryError, run
from drafts import make_model, runtime_schemas
from generators import GENERATORS, WITHOUT_GENERATOR
from graphs import save
from harness import normal
from operator_graphs import OPSETS, OperatorGraph

COVERED = {*GENERATORS, *itertools.chain(*WITHOUT_GENERATOR.values())}


def is_unknown(schema, folder):
    """Whether opfuse says of an operator that it does not support it."""
    inputs, outputs = ["x"] * schema.min_input, [f"y{i}" for i in range(max(schema.min_output, 1))]
    node = helper.make_node(schema.name, inputs, outputs, domain=schema.domain)
    for name, attribute in schema.attributes.items():
        if attribute.required:
            node.attribute.add(name=name, type=int(attribute.type))
    graph = helper.make_graph(
        [node],
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])],
        [helper.make_empty_tensor_value_info("y0")],
    )
    try:
        run(save(make_model(graph, OPSETS[-1]), folder), {"x": normal(1)}, device="cpu")
    except LibraryError as error:
        return f"'{schema.name}'" in str(error) and "not supported" in str(error)
    return False


def test_every_standard_operator_has_a_generator_or_a_reason():
    schemas = onnx.defs.get_all_schemas_with_history()
    assert {s.name for s in schemas if not s.domain and s.since_version <= OPSETS[-1]} <= COVERED


def test_every_other_operator_that_runs_has_a_generator(tmp_path):
    others = {f"{s.domain}.{s.name}": s for s in onnx.defs.get_all_schemas() if s.domain}
    others |= runtime_schemas()
    known = {name for name, schema in others.items() if not is_unknown(schema, tmp_path)}
    assert "com.microsoft.FusedConv" in known
    assert known <= COVERED


def test_every_generator_gives_nodes_and_varies_all_attributes():
    for operator in GENERATORS:
        graph = OperatorGraph(seed=0, operators=[operator])
        graph.grow()
        assert not graph.unvaried
