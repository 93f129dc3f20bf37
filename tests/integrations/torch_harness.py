"""What the tests of the torch.compile backend share."""

import contextlib
import warnings
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import opfuse
from opfuse.torch import FallbackWarning


@dataclass
class Usage:
    engines: list = field(default_factory=list)  # Weak references.
    runs: int = 0
    fallbacks: list = field(default_factory=list)


class _CountedEngine:
    def __init__(self, engine, usage):
        self.engine, self.usage = engine, usage

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run_into(self, *args):
        self.usage.runs += 1
        self.engine.run_into(*args)


@contextlib.contextmanager
def watch_opfuse():
    """From a clean start, what opfuse compiles, runs and leaves to PyTorch."""
    usage, compile_engine = Usage(), opfuse.compile

    def record(*args, **options):
        engine = compile_engine(*args, **options)
        engine._engine = _CountedEngine(engine._engine, usage)
        usage.engines.append(weakref.ref(engine))
        return engine

    def note(message, category, *_args):
        if category is FallbackWarning:
            usage.fallbacks.append(str(message))

    torch.compiler.reset()
    with (
        mock.patch.object(opfuse, "compile", record),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", FallbackWarning)
        warnings.showwarning = note
        yield usage


def compiled(model, device, freezing=False, **settings):
    options = {"device": device, "freezing": freezing, "tune": False}
    return torch.compile(model, backend="opfuse", options=options, **settings)


def memory_of(tree):
    """For each tensor: the first that shares its storage, its offset, and its strides."""
    tensors = [
        leaf
        for leaf in tree_leaves(tree)
        if torch.is_tensor(leaf) and leaf.layout == torch.strided and leaf.numel()
    ]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (
            storages.index(storage),
            tensor.storage_offset(),
            [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
        )
        for tensor, storage in zip(tensors, storages, strict=True)
    ]


def assert_same(result, expected, **tolerances):
    """In values, types, strides and aliasing."""
    torch.testing.assert_close(result, expected, equal_nan=True, **tolerances)
    ours, theirs = memory_of(result), memory_of(expected)
    assert ours == theirs, f"the layouts differ: {ours} and {theirs}"
