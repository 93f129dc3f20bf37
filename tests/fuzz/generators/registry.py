"""A generator proposes one node of an operator, with random operands and attributes:

    @generates("LeakyRelu", smooth=True)
    def leaky_relu(g):
        g.add(g.data(), alpha=g.factor())

`g` is a drafts.Draft. Where a generator avoids a valid node because ONNX Runtime gets it wrong, a
comment says how.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cases import NEW_RUNTIME

GENERATORS = {}
WITHOUT_KERNEL = set()  # The installed ONNX Runtime is too old for these.

# For an operator whose results are elements of its operands.
MOVES = {"moves": True, "exact": True, "smooth": True, "special": True, "extreme": True}


@dataclass
class Generator:
    operator: str
    propose: Callable
    moves: bool = False  # It does no arithmetic.
    exact: bool = False  # Its arithmetic does not round multiples of 1/256.
    smooth: bool = False  # It does not magnify the rounding errors of its operands.
    special: bool = False  # It takes infinities and NaN.
    extreme: bool = False  # It takes the least and the largest integers.
    large: bool = False  # It takes floats of a hundred or so.
    opsets: range = range(7, 99)  # Those at which it is proposed.


def generates(*operators, needs_new_runtime=False, **traits):
    def register(propose):
        for operator in operators:
            assert operator not in GENERATORS, operator
            if needs_new_runtime and not NEW_RUNTIME:
                WITHOUT_KERNEL.add(operator)
            else:
                GENERATORS[operator] = Generator(operator, propose, **traits)
        return propose

    return register
