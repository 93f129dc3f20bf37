"""A small model whose results on the GPU are exact, for tests of the order of streams."""

import torch

LONG = 100_000_000  # Cycles.
# Small whole numbers make every result exact. It has a temporary between two kernels.
LINEAR = """g (float[n,64] x, float[64,64] w) => (float[n,64] y) {
    p = MatMul(x, w)
    a = Abs(p)
    y = MatMul(a, w)
}"""


def numbers(*shape):
    return torch.randint(-3, 4, shape, device="cuda").float()


def linear(x, w):
    return ((x.double() @ w.double()).abs() @ w.double()).float()
