"""One error names all that keeps a model from running."""

import pytest

from graphs import parse, save


def refusal(opfuse, folder, model):
    return opfuse("run", save(model, folder), "--device", "cpu", status=2).stderr


def test_every_missing_size_is_listed(opfuse, tmp_path):
    model = parse("""g (float[batch,sequence] x, float[batch,past] cache, float[total] mask,
        float[] z) => (float[?,?] y) { y = Neg(x) }""")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + sequence"
    message = refusal(opfuse, tmp_path, model)
    assert "--dim batch=N --dim sequence=N --dim past=N and --shape z=..." in message
    assert "past + sequence" not in message


@pytest.mark.parametrize("condition", ["Cast <to = 9> (k)", "Cast <to = 9> (first)"])
def test_every_unsupported_operator_is_listed(opfuse, tmp_path, condition):
    text = f"""g (float[2] x, float k) => (float[2] y) <float[2] a, float first> {{
        first = my.First(k)
        a = my.First(x)
        unranked = my.Second(a)
        [blameless] b = Relu(unranked)
        c = {condition}
        d = If(c) <then_branch = t () => (float[2] u) {{ s = my.Third(b)  u = my.Fourth(s) }},
                   else_branch = e () => (float[2] v) {{ v = my.Third(b) }}>
        y = Sum(d, first)
    }}"""
    message = refusal(opfuse, tmp_path, parse(text, domains=', "my" : 1'))
    for operator in ["First", "Second", "Third", "Fourth"]:
        assert message.count(f"the operator '{operator}' of the domain 'my'") == 1
    assert "node 'first' (First) and 1 more" in message
    assert "blameless" not in message
