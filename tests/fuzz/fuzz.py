"""Checks opfuse on random graphs. A seed always gives the same graph.

PYTHONPATH=tests/harness python tests/fuzz/fuzz.py --count 10000 --device cpu --keep failures
"""

import argparse
import functools
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from c_api import LibraryError, run
from graphs import optimize, save
from harness import CommandLine, assert_same_tensors, run_onnxruntime, write_tensors
from random_graphs import FIRST_ALGEBRA_SEED, REFUSALS, Generator


def merges_weights(opfuse, path, folder):
    """Such a file may give an infinity where weights of both signs made NaN of one."""
    report = opfuse.json("optimize", path, "-o", folder / "reported.onnx")
    return any(r["rule"] in ("merge-layers", "sum-through-product") for r in report["rewrites"])


def check(opfuse, seed, device, folder):
    """Leaves the model and its inputs in `folder`."""
    case = Generator(seed).case()
    path = save(case.model, folder)
    write_tensors(folder, case.inputs)
    expected = run_onnxruntime(path, case.inputs)
    assert_close = functools.partial(assert_same_tensors, rtol=1e-4, atol=2e-5 * case.scale)
    unfused = run(path, case.inputs, device=device, tune=False, fuse=False)
    assert_close(unfused, expected)
    assert_close(run(path, case.inputs, device=device, tune=False), unfused)
    flags = ("--opset", 23) if seed >= FIRST_ALGEBRA_SEED and seed % 2 else ()
    outputs = run_onnxruntime(optimize(opfuse, path, folder, *flags), case.inputs)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            lost_nan = np.isnan(wanted) & np.isinf(outputs[name])
            if lost_nan.any() and merges_weights(opfuse, path, folder):
                outputs[name] = np.where(lost_nan, wanted, outputs[name])
    assert_close(outputs, expected)


def passes(seed, device, keep):
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(CommandLine(), seed, device, Path(folder))
        except (
            AssertionError,
            LibraryError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
            *REFUSALS,
        ) as error:
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:1000]}", flush=True)
            if keep:
                shutil.copytree(folder, keep / str(seed), dirs_exist_ok=True)
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--keep", type=Path, help="a folder for the files of failing seeds")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    with ProcessPoolExecutor(options.jobs) as pool:
        try_seed = functools.partial(passes, device=options.device, keep=options.keep)
        passed = sum(pool.map(try_seed, seeds))
    print(f"{passed} of {len(seeds)} graphs passed")
    return passed != len(seeds)


if __name__ == "__main__":
    sys.exit(main())
