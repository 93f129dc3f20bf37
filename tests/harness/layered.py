"""Small models of repeated layers, whose nodes have names."""

import numpy as np
import onnx
from onnx import numpy_helper

from graphs import parse

NODES_IN_LAYER = 8


def with_weights(path, text, shapes):
    rng = np.random.default_rng(0)
    model = parse(text)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape) * np.prod(shape[1:]) ** -0.5
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)
    return path


def save_layers(path, count=3, rows=32, width=32):
    """A product, a gate and a residual softmax in each layer. The nodes are /layer.0/MatMul etc."""
    layers = (
        f"""["/layer.{i}/MatMul"] p{i} = MatMul(x{i}, w{i})
            ["/layer.{i}/Add"] a{i} = Add(p{i}, b{i})
            ["/layer.{i}/Tanh"] t{i} = Tanh(a{i})
            ["/layer.{i}/Mul"] g{i} = Mul(t{i}, a{i})
            ["/layer.{i}/Div"] d{i} = Div(g{i}, three)
            ["/layer.{i}/Softmax"] s{i} = Softmax(d{i})
            ["/layer.{i}/Sub"] r{i} = Sub(x{i}, s{i})
            ["/layer.{i}/Neg"] x{i + 1} = Neg(r{i})"""
        for i in range(count)
    )
    port = f"float[{rows}, {width}]"
    text = f"g ({port} x0) => ({port} x{count}) <float three = {{3}}> {{ {' '.join(layers)} }}"
    shapes = {f"w{i}": (width, width) for i in range(count)}
    return with_weights(path, text, shapes | {f"b{i}": (width,) for i in range(count)})


def save_mixture(path):
    """Has work for every emitter: a convolution and a pool, attention, and a norm."""
    text = """g (float[2, 8, 10, 10] image) => (float[2, 16, 32] y)
        <int64[3] tokens = {2, 32, 16}, float scale = {6}> {
        [conv] c = Conv(image, filters)
        [relu] r = Relu(c)
        [pool] p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
        [flatten] f = Reshape(p, tokens)
        [turn] x = Transpose <perm = [0, 2, 1]> (f)
        [query] q = MatMul(x, wq)
        [key] k = MatMul(x, wk)
        [value] v = MatMul(x, wv)
        [keys] kt = Transpose <perm = [0, 2, 1]> (k)
        [scores] s = MatMul(q, kt)
        [scale] d = Div(s, scale)
        [softmax] a = Softmax(d)
        [mix] m = MatMul(a, v)
        [residual] e = Add(m, x)
        [norm] n = LayerNormalization(e, gain)
        [out] o = MatMul(n, wo)
        [tanh] t = Tanh(o)
        [neg] y = Neg(t)
    }"""
    shapes = dict.fromkeys(["wq", "wk", "wv", "wo"], (32, 32))
    return with_weights(path, text, shapes | {"filters": (32, 8, 3, 3), "gain": (32,)})


def rename(path, names):
    """Of nodes and of values."""
    model = onnx.load(path)
    for named in (*model.graph.node, *model.graph.input, *model.graph.output):
        named.name = names.get(named.name, named.name)
    for node in model.graph.node:
        for ports in (node.input, node.output):
            ports[:] = [names.get(port, port) for port in ports]
    onnx.save(model, path)
    return path
