"""The plans of other GPUs, on the one that is present."""

import pytest

import opfuse
from exports import tiny_model
from test_zoo import NAMES, assert_matches, examples

pytestmark = pytest.mark.gpu


def compiled(name, target, **options):
    try:
        path = tiny_model(name, "dynamo", dynamic=False)
        return opfuse.compile(path, device="cuda", mimic=target, **options)
    except opfuse.UnsupportedError as error:
        if "cannot run the kernels of" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("products", ["library", "generated"])
@pytest.mark.parametrize("target", ["t4", "a100", "a10", "l4", "b200"])
@pytest.mark.parametrize("name", NAMES)
def test_each_side_of_the_race_is_right(name, target, products):
    ((inputs, expected),) = examples(name, dynamic=False)
    assert_matches(compiled(name, target, products=products, tune=False).run(inputs), expected)


@pytest.mark.parametrize("name", ["resnet50", "bert_base"])
def test_a_tuned_plan_is_right(name):
    ((inputs, expected),) = examples(name, dynamic=False)
    assert_matches(compiled(name, "a100").run(inputs), expected)
