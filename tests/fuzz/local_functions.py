"""Moves a node into a model-local function, whose attributes reach it in every way there is."""

import onnx
from onnx import AttributeProto, helper

DOMAIN = "local"


def decoy(attribute):
    """A default that the call overrides."""
    other = AttributeProto()
    other.CopyFrom(attribute)
    if other.type == AttributeProto.INT:
        other.i += 1
    elif other.type == AttributeProto.FLOAT:
        other.f += 1
    return other


def outline(chooser, node, name, opset):
    """Returns a call that takes the place of `node`, and its function."""
    inner = onnx.NodeProto()
    inner.CopyFrom(node)
    # The function's own names are those of the main graph too, where they mean other values.
    ports = [f"v{i + 1}" for i in range(len(node.input) + len(node.output))]
    inputs, outputs = ports[: len(node.input)], ports[len(node.input) :]
    inner.input[:] = inputs
    inner.output[:] = [new if old else "" for old, new in zip(node.output, outputs, strict=True)]
    call = helper.make_node(name, node.input, filter(None, node.output), domain=DOMAIN)
    imports = [helper.make_opsetid("", opset)]
    if node.domain:
        imports.append(helper.make_opsetid(node.domain, 1))
    function = helper.make_function(DOMAIN, name, inputs, filter(None, inner.output), [], imports)
    for attribute in inner.attribute:
        way = chooser.choose(["literal", "given", "default", "overridden"])
        if way == "literal":
            continue
        outer = AttributeProto()
        outer.CopyFrom(attribute)
        outer.name = chooser.choose([attribute.name, f"{attribute.name}_of_{name}"])
        if way == "given":
            function.attribute.append(outer.name)
        else:
            function.attribute_proto.append(outer if way == "default" else decoy(outer))
        if way != "default":
            call.attribute.append(outer)
        reference = AttributeProto(name=attribute.name, type=outer.type, ref_attr_name=outer.name)
        attribute.CopyFrom(reference)
    function.node.append(inner)
    return call, function
