"""PyTorch's own samples of modules and operators, against aot_eager. It prints a JSON line each.

PYTHONPATH=build/python python tests/integrations/torch_samples.py modules --samples 100

It is a program of its own because importing the samples changes PyTorch for the whole process.
"""

import argparse
import copy
import json
import random
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from torch_harness import assert_same, compiled, watch_opfuse

# Relative and absolute. The samples' elements reach 9, and their sums cancel.
TOLERANCES = {
    torch.float64: (1e-10, 1e-10),
    torch.float32: (1e-4, 1e-4),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
}


def module_cases(info, device, dtype):
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for sample in info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=False, training=training
        ):
            if (given := sample.forward_input) is not None:
                made = sample.constructor_input
                module = info.module_cls(*made.args, **made.kwargs).to(device, dtype)
                yield module.train(training), given.args, given.kwargs


def operator_cases(info, device, dtype):
    # The values of an empty tensor are arbitrary.
    if dtype in info.supported_dtypes(device) and "empty" not in info.name:
        for sample in info.sample_inputs(device, dtype):
            yield info.op, (sample.input, *sample.args), sample.kwargs


def outcome(case, compile_function):
    """The result, and all that the call could have changed."""
    callee, args, kwargs = copy.deepcopy(case)
    torch.manual_seed(0)
    result = compile_function(lambda *args, **kwargs: callee(*args, **kwargs))(*args, **kwargs)
    state = list(callee.state_dict().values()) if isinstance(callee, torch.nn.Module) else []
    leaves = tree_leaves((result, args, kwargs, state))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]


def check(case, settings):
    rtol, atol = TOLERANCES.get(settings.dtype, (1e-5, 1e-5))
    dynamic = settings.dynamic

    def reference():
        torch.compiler.reset()
        return outcome(case, lambda f: torch.compile(f, backend="aot_eager", dynamic=dynamic))

    failure = result = None
    with watch_opfuse() as usage:
        try:
            result = outcome(case, lambda f: compiled(f, settings.device, dynamic=dynamic))
            # Eager mode is quicker to ask, and nearly always agrees.
            assert_same(result, outcome(case, lambda f: f), rtol=rtol, atol=atol)
        except Exception as error:
            failure = error
    report = {"runs": usage.runs, "fallbacks": usage.fallbacks}
    if failure is None:
        return report
    try:
        expected = reference()
    except Exception:
        return report | {"skipped": "aot_eager fails"}
    try:
        if result is None:
            raise failure
        assert_same(result, expected, rtol=rtol, atol=atol)
    except Exception as error:
        return report | {"failed": str(error)[:600]}
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("modules", "operators"))
    parser.add_argument("names", nargs="*", help="such as nn.Linear or softmax; by default, all")
    parser.add_argument("--samples", type=int, default=3, help="how many of each, at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--dynamic", action="store_true")
    settings, failures = parser.parse_args(), 0
    infos, cases_of = (
        (module_db, module_cases) if settings.kind == "modules" else (op_db, operator_cases)
    )
    for info in infos:
        if settings.names and info.name not in settings.names:
            continue
        torch.manual_seed(settings.seed)
        cases = list(enumerate(cases_of(info, settings.device, settings.dtype)))
        count = min(len(cases), settings.samples)
        for index, case in random.Random(settings.seed).sample(cases, count):
            with torch.no_grad():
                report = check(case, settings)
            failures += "failed" in report
            print(json.dumps({"name": info.name, "sample": index} | report), flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
