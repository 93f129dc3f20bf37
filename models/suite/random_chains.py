"""Seeded convolution chains beyond the suite: other channels, sizes, windows and orders."""

import math
import random

from chains import Chain

FIRST_ID = 1001
ACTIVATIONS = ("relu", "gelu", "mish", "tanh", "sigmoid", "hardswish", "leaky_relu 0.1", "softplus")


def _convolution(rng: random.Random, rank: int, channels: int, width: int) -> tuple[str, float]:
    """The step, and how much larger it makes each spatial axis."""
    kernel = rng.choice((1, 2, 3, 3, 3) if rank == 3 else (1, 3, 3, 3, 4, 5, 7))
    stride = rng.choice((1, 1, 2)) if kernel > 1 else 1
    window = f"{width} k={kernel} s={stride} p={rng.choice((0, (kernel - 1) // 2))}"
    if channels % 2 == 0 and rng.random() < 0.15:
        window += " g=2"
    if rng.random() < 0.3:
        return f"conv_transpose {window}", stride
    return f"conv {window} d={rng.choice((1, 1, 1, 2)) if kernel < 5 else 1}", 1 / stride


def _followers(rng: random.Random, rank: int, width: int) -> list[str]:
    ones = ",1" * rank
    spatial = " ".join(map(str, range(2, rank + 2)))
    steps = rng.sample(ACTIVATIONS, rng.choice((1, 1, 2)))
    steps += rng.sample(
        ("batch_norm", f"add b[C{ones}]", f"mul s[C{ones}]", "mul 0.7"), rng.choice((0, 1, 2))
    )
    pools = (f"max_pool {rng.choice((2, 3))}", f"avg_pool {rng.choice((2, 3))}")
    norms = (f"group_norm {math.gcd(width, 4)}", "instance_norm", "softmax 1")
    steps += [rng.choice(kind) for kind in (pools, norms) if rng.random() < 0.4]
    rng.shuffle(steps)
    if not set(steps) & set(norms) and rng.random() < 0.4:
        steps.append(rng.choice((f"mean {spatial}", "max 1", "logsumexp 1 keep=1")))
    return steps


def random_chain(seed: int, elements: int = 100_000_000) -> Chain:
    """The larger of its input and its convolution's result has about this many elements."""
    rng = random.Random(f"chain {seed}")
    rank = rng.choice((2, 2, 3))
    channels = rng.choice((1, 3, 4, 6, 12, 20, 24, 40, 48, 96))
    width = rng.choice((10, 12, 20, 28, 36, 48, 56, 80, 96, 144))
    convolution, growth = _convolution(rng, rank, channels, width)
    batch = rng.choice((5, 12, 24, 50))
    side = (elements / batch / max(channels, width * growth**rank)) ** (1 / rank)
    sizes = [max(round(side * rng.uniform(0.8, 1.25)), 15) for _ in range(rank)]
    steps = (convolution, *_followers(rng, rank, width))
    name = "_".join(step.split()[0] for step in steps)[:27]
    return Chain(FIRST_ID + seed, name, "plain", ((batch, channels, *sizes),), steps)
