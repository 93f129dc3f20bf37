"""Random PyTorch programs with views, mutation and graph breaks, against aot_eager.

PYTHONPATH=build/python python tests/integrations/torch_programs.py --count 1000
"""

import argparse
import random
import sys

import torch
from torch_harness import assert_same, compiled, watch_opfuse

VIEWS = (
    "{a}.t()",
    "{a}.transpose(0, -1)",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}[..., -2:]",
    "{a}[: {b}.shape[0] // 2 + 1]",
    "{a}[-1]",
    "{a}.view(-1)",
    "{a}.reshape(-1, {a}.shape[0])",
    "{a}.unsqueeze(0)",
    "{a}.detach()",
    "{a}.contiguous()",
    "{a}.chunk(2, -1)[1]",
    "{a}.diagonal()",
    "{a}[:1].expand_as({a})",
)
ARITHMETIC = (
    "{a} + 1",
    "{a} - {b}",
    "{a} * {b}.tanh()",
    "{a} / {b}.shape[-1]",
    "{a} + n",
    "{a}.clone()",
    "{a}.relu()",
    "{a}.softmax(-1)",
    "{a}.mean(0, keepdim=True)",
    "{a}.flip(0)",
    "{a}.sin() @ {b}.cos().t()",
    "torch.cat([{a}, {b}])",
    "{a}.sort(-1).values",  # PyTorch keeps it, so it splits a region.
)
WRITES = (
    "{a}.add_(1)",
    "{a}.mul_(0.5)",
    "{a}.copy_({b} * 2)",
    "{a}[0] = 3",
    "{a}[..., 1:].neg_()",
    "{a}[::2] += {b}.mean()",
    "{a}.clamp_(min=-0.5)",
)
# Rows, columns and the number `n`, for one call after another.
CALLS = ((4, 6, 2), (6, 4, -3), (5, 5, 7), (4, 6, 2))


def _arguments(call, device):
    rows, columns, n = call
    generator = torch.Generator().manual_seed(rows)
    x, y = (torch.randn(s, generator=generator) for s in ((rows, columns), (columns, rows)))
    return x.to(device), y.to(device).t(), n


def _define(source):
    scope = {"torch": torch}
    exec(source, scope)
    return scope["program"]


def _source(lines, results):
    body = [*lines, f"return {', '.join(results)}, v0 * 2"]
    return "def program(v0, v1, n):\n" + "".join(f"    {line}\n" for line in body)


def _runs(source):
    try:
        for call in CALLS:
            results = _define(source)(*_arguments(call, "cpu"))
            if not all(result.numel() for result in results):
                return False
    except (RuntimeError, IndexError):
        return False
    return True


def make_program(seed):
    rng, lines, names = random.Random(seed), [], ["v0", "v1"]
    while len(lines) < 10:
        kind = rng.choices((VIEWS, ARITHMETIC, WRITES, None), (4, 4, 3, 1))[0]
        if kind is None:
            lines.append("torch._dynamo.graph_break()")
            continue
        line = rng.choice(kind).format(a=rng.choice(names[-3:]), b=rng.choice(names))
        made = [] if kind is WRITES else [f"v{len(names)}"]
        line = " = ".join([*made, line])
        if _runs(_source([*lines, line], names + made)):
            lines.append(line)
            names += made
    return _source(lines, [names[-1], *rng.sample(names, 2)])


def check_program(seed, device):
    """Returns what opfuse did, or None if aot_eager itself fails."""
    source, dynamic = make_program(seed), (None, True)[seed % 2]

    def outcomes(program):
        calls = [_arguments(call, device) for call in CALLS]
        return [(program(*arguments), arguments) for arguments in calls]

    torch.compiler.reset()
    try:
        expected = outcomes(torch.compile(_define(source), backend="aot_eager", dynamic=dynamic))
    except (RuntimeError, AssertionError):
        return None
    with watch_opfuse() as usage:
        try:
            results = outcomes(compiled(_define(source), device, dynamic=dynamic))
            assert_same(results, expected, rtol=1e-5, atol=1e-5)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{source}")
            raise
    return usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    settings, failures = parser.parse_args(), 0
    for seed in range(settings.first, settings.first + settings.count):
        try:
            usage = check_program(seed, settings.device)
            print(seed, f"{usage.runs} runs {set(usage.fallbacks)}" if usage else "aot_eager fails")
        except Exception as error:
            failures += 1
            print(seed, "FAILED", error, *error.__notes__, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
