"""Matrix products, Einsum and determinants."""

from cases import require
from generators.registry import generates


def factors(g, dtypes=None):
    """Two operands of a MatMul."""
    a = g.data(1, 4, dtypes and dtypes[0])
    shape = [*g.broadcastable(a.shape[:-2]), a.shape[-1], g.size()]
    return a, g.tensor(a.shape[-1:] if g.chance(0.15) else shape, dtypes[1] if dtypes else a.dtype)


@generates("MatMul", exact=True, smooth=True)
def matmul(g):
    a, b = factors(g)
    # ONNX Runtime leaves sums of nothing uninitialized, unless both operands are matrices.
    require(a.shape[-1] > 0 or a.rank == b.rank == 2)
    require(0 not in b.shape[:-2] or a.array.size > 0)  # It broadcasts their 1 and 0 to 1.
    g.add(a, b)


@generates("Gemm", smooth=True)
def gemm(g, **more):
    a, flip_a, flip_b = g.data(2, 2), g.flag(), g.flag()
    (rows, depth), columns = a.shape[:: -1 if flip_a else 1], g.size()
    b = g.tensor([depth, columns][:: -1 if flip_b else 1], a.dtype)
    c = g.tensor(g.broadcastable([rows, columns], grow=False), a.dtype)
    attributes = {"alpha": g.factor(), "beta": g.choose([0.0, g.factor(), g.factor()])}
    if depth == 0:  # ONNX Runtime then ignores beta.
        attributes["beta"] = 1.0
    c = g.maybe(c) if g.opset >= 11 else c
    g.add(a, b, c, transA=flip_a, transB=flip_b, **attributes, **more)


@generates("Einsum", exact=True, smooth=True)
def einsum(g):
    dtype = g.dtype()
    # ONNX Runtime dies of an empty axis.
    sizes = {letter: g.between(1, 4) for letter in "ijkB"}
    batch = g.maybe(g.several(g.between(0, 2), 1, 3), 0.3)
    terms, operands = [], []
    for _ in range(g.between(1, 3)):
        letters = g.random.choice(list(sizes), g.between(0, 3), replace=g.chance(0.2)).tolist()
        shape = [sizes[letter] for letter in letters]
        if batch is not None:
            at = g.choose([0, 0, len(letters)])
            letters.insert(at, "...")
            shape[at:at] = [g.choose([size, size, 1]) for size in batch]
        terms.append("".join(letters))
        operands.append(g.tensor(shape, dtype))
    equation = g.choose([",", ", "]).join(terms)
    if g.chance(0.75):
        kept = [letter for letter in sizes if letter in equation and g.chance(0.6)]
        equation += "->" + "".join(g.random.permutation(kept + ["..."] * (batch is not None)))
    g.add(*operands, equation=equation)


@generates("Det")
def determinant(g):
    g.add(g.tensor([*g.shape(g.between(0, 2)), *[g.between(1, 3)] * 2], g.dtype()))
