"""Fuses the operators of an ONNX model, and runs it on the GPU.

    outputs = opfuse.compile("model.onnx", precision="tf32").run({"x": x})

Keyword options are the command line's flags, such as `strict=True`, `dim={"batch": 8}` and
`shape={"x": (1, 3, 224, 224)}`. `rules` takes ONNX text, or a `pathlib.Path` to it. A report is
what the command prints with `--json`.
"""

import os
import warnings

from opfuse import _core, peers
from opfuse._engine import Engine, Report, parse
from opfuse._errors import (
    DeviceError,
    Error,
    InvalidInputError,
    NoGpuWarning,
    PlanRebuiltWarning,
    UnmeasuredRangesWarning,
    UnsupportedError,
)
from opfuse._model import Model, Path, Source, loaded
from opfuse._options import settings
from opfuse._tensors import Port, Tensors, arguments, first_gpu

__all__ = [
    "DeviceError",
    "Engine",
    "Error",
    "InvalidInputError",
    "Model",
    "NoGpuWarning",
    "PlanRebuiltWarning",
    "Port",
    "UnmeasuredRangesWarning",
    "UnsupportedError",
    "bench",
    "compare",
    "compile",
    "devices",
    "explain",
    "inspect",
    "optimize",
    "profile",
    "write_plan",
]
__version__ = _core.version


def _settings_to_run(options: dict[str, object]) -> list[tuple[str, str]]:
    """For the public functions that run a model, whose caller a warning names."""
    if warning := _core.check_device(settings({"device": options.get("device")})):
        warnings.warn(warning, NoGpuWarning, stacklevel=3)
    return settings(options)


def inspect(model: Source, **options: object) -> Report:
    """Ports, operators, weights and what will not run. Given a path, it reads no weights."""
    if isinstance(model, str | os.PathLike):
        return parse(_core.inspect_file(model, settings(options)))
    return parse(loaded(model).inspect(settings(options)))


def optimize(model: Source, output: Path, **options: object) -> Report:
    """Writes an optimized, standard ONNX file. `from_` and `to` keep a part of the model."""
    report = parse(loaded(model).optimize(output, settings(options)))
    if report["conversion"] and report["conversion"]["samples"] == 0:
        warnings.warn(
            "ranges were not measured, so values may overflow; give real inputs with samples=",
            UnmeasuredRangesWarning,
            stacklevel=2,
        )
    return report


def explain(model: Source, inputs: Tensors = None, **options: object) -> Report:
    """The kernels, and why the rest did not fuse. It needs no GPU."""
    return parse(loaded(model).explain(settings(options), arguments(inputs)))


def compare(model: Source, inputs: Tensors = None, **options: object) -> Report:
    """Unfused against fused, on random values where no input is given. See `passed`."""
    return parse(loaded(model).compare(_settings_to_run(options), arguments(inputs)))


def profile(model: Source, inputs: Tensors = None, **options: object) -> Report:
    """Each kernel's measured time, against its roofline time."""
    return parse(loaded(model).profile(_settings_to_run(options), arguments(inputs)))


def bench(model: Source, inputs: Tensors = None, **options: object) -> Report:
    """Latency, throughput, memory and start-up time. `against="onnxruntime"` times that too."""
    chosen = _settings_to_run({"peer": peers.COMMAND} | options)
    return parse(loaded(model).bench(chosen, arguments(inputs)))


def compile(model: Source, examples: Tensors = None, **options: object) -> Engine:
    """Compiles and tunes for the sizes that the model, the options and the examples fix.

    A plan file brings its own kernels and tuning. Examples on a GPU choose that GPU.
    """
    gpu = first_gpu(examples)
    if gpu is not None:
        asked = str(options.get("device") or "auto").lower()
        if asked not in ("auto", "cuda", f"cuda:{gpu}"):
            raise InvalidInputError(f"the examples are on cuda:{gpu}, and the device is {asked}")
        options["device"] = f"cuda:{gpu}"
    engine = Engine(loaded(model).compile(_settings_to_run(options), arguments(examples, gpu)))
    if (plan := engine.describe().get("plan")) and plan["rebuilt"]:
        warnings.warn(
            f"the plan file was rebuilt: {plan['reason']}", PlanRebuiltWarning, stacklevel=2
        )
    return engine


def write_plan(model: Source, output: Path, examples: Tensors = None, **options: object) -> Report:
    """Compiles and tunes, and writes a plan file that `compile` loads without doing either."""
    chosen = settings(options) if options.get("target") else _settings_to_run(options)
    return parse(loaded(model).write_plan(output, chosen, arguments(examples)))


def devices() -> Report:
    return parse(_core.devices())
