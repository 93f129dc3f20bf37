"""Branches, loops, sequences and optionals, each between tensors."""

import numpy as np

from cases import require
from generators.registry import MOVES, generates

ARITHMETIC = {"exact": True, "smooth": True}


@generates("If", **ARITHMETIC)
def branch(g):
    other = g.choose(["Abs($x)", "Concat <axis = 0> ($x, $x)", "Identity($x)"])
    text = f"""$y = If($condition) <
        then_branch = yes () => ($negated) {{ $negated = Neg($x) }},
        else_branch = no () => ($other) {{ $other = {other} }}>"""
    g.add_text(text, condition=g.given(g.chance(0.5)), x=g.data(1, 3, np.dtype("f")))


@generates("Loop", **ARITHMETIC)
def loop(g):
    x, trips = g.data(0, 2, np.dtype("f")), g.between(1, 4)
    results = g.choose(["$y, $all", "$last, $y"])
    counted, conditional = g.choose([(True, True), (True, False), (False, True)])
    count, start = "$trips" if counted else '""', "$start" if conditional else '""'
    text = f"""{results} = Loop({count}, {start}, $x) <
        body = step (int64 $i, bool $going, $total) => ($more, $next, $item) {{
            $number = Cast <to = 1> ($i)
            $more = Less($number, $limit)
            $next = Add($total, $x)
            $item = Mul($total, $number)
        }}>"""
    limit = g.setting(g.between(0, 4), "f")
    g.add_text(text, x=x, trips=g.setting(trips), start=g.setting(True, bool), limit=limit)


@generates("Scan", **ARITHMETIC, opsets=range(9, 99))
def scan(g):
    x = g.data(1, 3, np.dtype("f"))
    require(x.array.size > 0)
    axis = g.axis(x.rank)
    attributes = {
        "scan_input_axes": axis,
        "scan_output_axes": g.axis(x.rank),
        "scan_input_directions": g.between(0, 1),
        "scan_output_directions": g.between(0, 1),
    }
    listed = "".join(f"{name} = [{value}], " for name, value in attributes.items())
    text = f"""{g.choose(["$y, $all", "$last, $y"])} = Scan($start, $x) <
        num_scan_inputs = 1, {listed}
        body = step ($total, $row) => ($next, $item) {{
            $next = Add($total, $row)
            $item = Neg($next)
        }}>"""
    g.add_text(text, x=x, start=g.tensor(np.delete(x.shape, axis).astype(int).tolist(), "f"))


def through_sequence(g, edit, length):
    """Edits a sequence of `$a` and `$b` into `$list`, of this length, and reads it."""
    a = g.data(1, 3, g.choose([np.dtype("f"), np.dtype("q")]))
    stacks = g.between(0, 1)
    read = {
        "SequenceAt": "SequenceAt($list, $at)",
        "SequenceLength": "SequenceLength($list)",
        "ConcatFromSequence": "ConcatFromSequence"
        f" <axis = {g.axis(a.rank + stacks)}, new_axis = {stacks}> ($list)",
    }
    reading = read.get(g.op) or g.choose(list(read.values()))
    g.add_text(
        f"$pair = SequenceConstruct($a, $b)  {edit}  $y = {reading}",
        a=a,
        b=g.tensor(a.shape, a.dtype),
        c=g.tensor(a.shape, a.dtype),
        at=g.setting(g.between(-length, length - 1)),
        position=g.setting(g.between(-2, 1), g.choose("iq")),
    )


@generates("SequenceConstruct", "SequenceAt", "SequenceLength", "ConcatFromSequence", **MOVES)
def read_sequence(g):
    through_sequence(g, "$list = SequenceConstruct($b, $c, $a)", 3)


@generates("SequenceInsert", **MOVES)
def sequence_insert(g):
    through_sequence(g, f"$list = SequenceInsert($pair, $c{g.choose(['', ', $position'])})", 3)


@generates("SequenceErase", **MOVES)
def sequence_erase(g):
    through_sequence(g, f"$list = SequenceErase($pair{g.choose(['', ', $position'])})", 1)


@generates("SequenceEmpty", **MOVES)
def sequence_empty(g):
    through_sequence(
        g, "$none = SequenceEmpty <dtype = 1> ()  $list = SequenceInsert($none, $c)", 1
    )


@generates("SequenceMap", **ARITHMETIC)
def sequence_map(g):
    body = "each (float[] $item, float[] $shared) => (float[] $sum) { $sum = Add($item, $shared) }"
    through_sequence(g, f"$list = SequenceMap <body = {body}> ($pair, $c)", 2)


@generates("SplitToSequence", **MOVES)
def split_to_sequence(g):
    x = g.data(1, 3)
    axis = g.axis(x.rank)
    length = x.shape[axis]
    require(length > 0)
    cut = g.between(0, length)
    split = g.setting(g.option(g.between(1, 3), [cut, length - cut]))
    # With `split`, ONNX Runtime heeds `keepdims`, which ONNX says to ignore.
    keepdims = 1 if split else g.between(0, 1)
    operands = "$x, $split" if split else "$x"
    text = f"""
        $list = SplitToSequence <axis = {axis}, keepdims = {keepdims}> ({operands})
        $y = SequenceAt($list, $at)"""
    g.add_text(text, x=x, at=g.setting(g.between(-1, 0)), **({"split": split} if split else {}))


@generates("Optional", "OptionalGetElement", "OptionalHasElement", **MOVES)
def optional(g):
    reader = "OptionalHasElement" if g.op == "OptionalHasElement" else "OptionalGetElement"
    g.add_text(f"$maybe = Optional($x)  $y = {reader}($maybe)", x=g.data(0, 3, np.dtype("f")))
