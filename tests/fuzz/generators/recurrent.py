"""RNN, GRU and LSTM."""

import numpy as np

from generators.registry import generates

CELLS = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}  # Gates and activations.
PARAMETERS = {"Tanh": 0, "Sigmoid": 0, "Relu": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1}
PARAMETERS |= {"Elu": 1, "HardSigmoid": 2, "ScaledTanh": 2, "Affine": 2}
NUMBERS = ["activation_alpha", "activation_beta"]


def activations(g, count):
    names = g.maybe([g.choose(list(PARAMETERS)) for _ in range(count)], 0.4)
    if names and g.op == "RNN":
        # ONNX Runtime takes an RNN's parameters by direction, and dies where one is missing.
        numbers = [0.25, 0.5][:count]
        return {"activations": names[:1] * count} | dict.fromkeys(NUMBERS, numbers)
    alphas, betas = (
        [g.choose([0.25, 0.5]) for name in names or [] if PARAMETERS[name] >= needed]
        for needed in (1, 2)
    )
    return {"activations": names, "activation_alpha": alphas, "activation_beta": betas}


@generates(*CELLS)
def recurrent(g):
    gates, functions = CELLS[g.op]
    direction = g.option("forward", "reverse", "bidirectional")
    directions = 2 if direction == "bidirectional" else 1
    (steps, batch, features, hidden), dtype = g.several(4, 1, 3), g.dtype()

    def small(*shape):
        return g.given(g.numbers(shape, dtype) / 4, dtype)

    g.add(
        g.tensor([steps, batch, features], dtype),
        small(directions, gates * hidden, features),
        small(directions, gates * hidden, hidden),
        g.maybe(small(directions, 2 * gates * hidden)),
        # ONNX Runtime leaves the last state of an empty sequence unwritten.
        g.maybe(g.within(1, steps, [batch], np.int32), 0.4),
        *(g.maybe(small(directions, batch, hidden)) for _ in range(2)),
        g.maybe(small(directions, 3 * hidden)),
        outputs=[g.chance(0.7) for _ in range(3)],
        direction=direction,
        hidden_size=hidden,
        clip=g.option(None, 0.5),
        input_forget=g.flag(),
        linear_before_reset=g.flag(),
        layout=g.option(0),  # ONNX Runtime has no other.
        **activations(g, functions * directions),
    )
