"""Rules and operator bodies that users write, starting from the manual's examples."""

import re

import numpy as np
import onnx
import pytest

from c_api import run
from graphs import count_operators, parse, save
from harness import ROOT, assert_same_tensors, normal, run_onnxruntime

MANUAL = (ROOT / "docs" / "rewrites.md").read_text()
RULE, DEFINITION = re.findall(r"```onnx[^\n]*\n(.*?)```", MANUAL, re.DOTALL)
INPUTS = {"x": normal(3, 4)}


def graph(nodes, outputs="float[3,4] y", opset=20):
    constants = "<float k = {1.702}, float other = {1.7}, int64[2] turned = {4, 3}>"
    text = f"g (float[3,4] x) => ({outputs}) {constants} {{ {nodes} }}"
    return parse(text, opset, domains=', "acme": 1')


def rule(pattern, replacement, head="(x) => (y)"):
    return "".join(
        f'<domain: "{domain}", opset_import: ["": 20, "acme": 1]> mine {head} {{ {nodes} }}\n'
        for domain, nodes in (("pattern", pattern), ("replacement", replacement))
    )


@pytest.fixture
def optimized(opfuse, tmp_path):
    def optimize(model, text, flag="--rules", status=0):
        (tmp_path / "user.txt").write_bytes(text.encode())
        target = tmp_path / "out.onnx"
        arguments = (save(model, tmp_path), "-o", target, flag, tmp_path / "user.txt", "--json")
        done = opfuse("optimize", *arguments, status=status)
        return (onnx.load(target) if status == 0 else None), done.stdout + done.stderr

    return optimize


@pytest.mark.parametrize("text", [RULE, "\ufeff" + RULE.replace("\n", "\r\n")], ids=["lf", "crlf"])
def test_the_manuals_rule(optimized, text):
    model = graph("a = Mul(k, x) b = Sigmoid(a) y = Mul(b, x)")
    after, _ = optimized(model, text)
    onnx.checker.check_model(after, full_check=True)
    assert count_operators(after) == {"QuickGelu": 1}
    assert_same_tensors(run_onnxruntime(after, INPUTS), run_onnxruntime(model, INPUTS))


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [
        ("a = Mul(other, x) b = Sigmoid(a) y = Mul(b, x)", "", ""),
        ("a = Mul(k, x) b = Sigmoid(a) n = Neg(x) y = Mul(b, n)", "", ""),
        ("a = Mul(k, x) b = Sigmoid(a) y = Mul(b, x)", ", float[3,4] b", "'b' is read elsewhere"),
    ],
)
def test_near_misses(optimized, nodes, outputs, reason):
    after, report = optimized(graph(nodes, f"float[3,4] y{outputs}"), RULE)
    assert "QuickGelu" not in count_operators(after)
    assert reason in report


def test_attributes_are_bound_and_defaults_match(optimized):
    text = rule(
        "a = LeakyRelu <alpha: float = @slope> (x) y = Softmax <axis = -1> (a)",
        "y = acme.Both <slope: float = @slope> (x)",
        "<slope> (x) => (y)",
    )
    after, _ = optimized(graph("a = LeakyRelu <alpha = 0.25> (x) y = Softmax(a)"), text)
    assert [(a.name, a.f) for a in after.graph.node[0].attribute] == [("slope", 0.25)]
    after, _ = optimized(graph("a = LeakyRelu(x) y = Softmax <axis = 0> (a)"), text)
    assert "Both" not in count_operators(after)


@pytest.mark.parametrize(("stated", "matches"), [("float[3,?]", 1), ("float[?]", 0), ("int64", 0)])
def test_stated_types_are_conditions(optimized, stated, matches):
    after, _ = optimized(
        graph("y = Abs(x)"), rule("y = Abs(x)", "y = Exp(x)", f"({stated} x) => (y)")
    )
    assert count_operators(after)["Exp"] == matches


def test_a_reshape_matches_by_its_result(optimized):
    text = rule("s = Constant <value_ints = [-1, 3]> () y = Reshape(x, s)", "y = acme.Turn(x)")
    after, _ = optimized(graph("y = Reshape(x, turned)", "float[4,3] y"), text)
    assert count_operators(after) == {"Turn": 1}


def test_a_replacement_is_not_searched_again(optimized):
    after, _ = optimized(graph("y = Sin(x)"), rule("y = Sin(x)", "a = Sin(x) y = Sin(a)"))
    assert count_operators(after) == {"Sin": 2}


def test_a_replacement_of_another_type_is_refused(optimized):
    after, report = optimized(graph("y = Sin(x)"), rule("y = Sin(x)", "y = Transpose(x)"))
    assert count_operators(after) == {"Sin": 1}
    assert "the replacement gives f32[4,3]" in report


def test_a_plan_uses_rules_and_compare_judges_them(opfuse, device, tmp_path):
    path, text = save(graph("y = Sin(x)"), tmp_path), rule("y = Sin(x)", "y = Cos(x)")
    assert_same_tensors(run(path, INPUTS, device=device, rules=text), {"y": np.cos(INPUTS["x"])})
    (tmp_path / "wrong.txt").write_text(text)
    opfuse("compare", path, "--device", device, "--rules", tmp_path / "wrong.txt", status=1)


@pytest.mark.parametrize("opset", [17, 21])
def test_the_manuals_definition(opfuse, optimized, device, tmp_path, opset):
    model = graph("y = acme.SoftCap <cap = 2.0> (x)", opset=opset)
    expected = {"y": 2 * np.tanh(INPUTS["x"] / 2)}
    after, _ = optimized(model, DEFINITION, "--define")
    assert_same_tensors(run_onnxruntime(after, INPUTS), expected)
    flags = ("--device", device, "--define", tmp_path / "user.txt")
    assert_same_tensors(opfuse.run(tmp_path / "model.onnx", INPUTS, *flags), expected)


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--rules", "# nothing\n", "holds no function"),
        ("--rules", rule("y = Sin(x", "y = Cos(x)"), "line: 1"),
        ("--rules", RULE.replace('"replacement"', '"pattern"'), "has a second pattern"),
        ("--rules", rule("y = Sin(x)", "y = Cos(x)").splitlines()[0], "has no replacement"),
        ("--rules", DEFINITION, 'must be "pattern" or "replacement"'),
        ("--rules", rule("y = Sin(x)", "y = Cos(z)"), "nothing defines the value 'z'"),
        ("--rules", rule("y = Sinus(x)", "y = Cos(x)"), "has no operator 'Sinus'"),
        ("--rules", rule("y = Sin(x)", "y = their.Cos(x)"), "lacks the domain 'their'"),
        ("--rules", rule("y = Sin(x)", "y = Cos(z)", "(x, z) => (y)"), "on its input 'z'"),
        ("--rules", rule("y = Sin(x)", "y = Elu <alpha: float = @a> (x)"), "no attribute 'a'"),
        ("--rules", rule("y = Sin(x)", "y = Gelu(x)"), "opset 12 has no operator 'Gelu'"),
        ("--rules", rule("y = Sin(x)", "y = Softmax(x)"), "means something else in opset 12"),
        ("--define", DEFINITION, "opset 12 has no operator 'CastLike'"),
        ("--define", '<opset_import: ["": 12]> F (x) => (y) { y = Sin(x) }', "needs the domain"),
        (
            "--define",
            '<domain: "acme", opset_import: ["acme": 1]> F (x) => (y) { y = acme.F(x) }',
            "cannot be inlined",
        ),
    ],
)
def test_bad_text_is_named(optimized, flag, text, cause):
    assert cause in optimized(graph("y = Sin(x)", opset=12), text, flag, status=2)[1]
