"""From one node of an ATen graph to ONNX nodes."""

import operator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opfuse.torch import _lowerings  # noqa: F401 (importing registers them)
from opfuse.torch._builder import DTYPES, LOWERINGS, Builder, NoLoweringError, Value, require
from opfuse.torch._sizes import Symbols


def tensors_of(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _require_plain(tensor: torch.Tensor) -> None:
    require(tensor.dtype in DTYPES, f"opfuse has no {tensor.dtype}")
    require(tensor.layout == torch.strided, f"opfuse has no {tensor.layout}")
    require(tensor.device.type in ("cpu", "cuda"), f"opfuse has no device {tensor.device.type}")
    require(not tensor.is_neg(), "an input is negated lazily")


class _Recorder(TorchDispatchMode):
    """Lowers the operators that run on fake tensors, or else their decompositions."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        # By id. The tensor is kept so that its id is not used again.
        self.values: dict[int, tuple[torch.Tensor, Value | None]] = {}

    def bind(self, tensor: torch.Tensor, name: str | None) -> None:
        value = None if name is None else Value(name, tensor.dtype, tensor.shape)
        self.values[id(tensor)] = tensor, value

    def find(self, tensor: torch.Tensor) -> Value | None:
        return self.values.get(id(tensor), (None, None))[1]

    def operand(self, tensor: torch.Tensor) -> Value:
        if (value := self.find(tensor)) is None:
            raise NoLoweringError("its decomposition reads a tensor that opfuse does not compute")
        return value

    def lower(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        self.builder.operands, self.builder.result = args, result
        args, kwargs = tree_map_only(torch.Tensor, self.operand, (args, kwargs))
        for tensor in tensors_of(result)[:1]:
            _require_plain(tensor)
        with _disable_current_modes():
            lowered = LOWERINGS[op](self.builder, *args, **kwargs)
            values: list[Any] = [lowered] if isinstance(lowered, Value) else list(lowered)
            tensors = [result] if isinstance(result, torch.Tensor) else list(result)
            values += [None] * (len(tensors) - len(values))
            for tensor, value in zip(tensors, values, strict=True):
                if value is not None:
                    _require_plain(tensor)
                    self.bind(tensor, self.builder.cast(value, tensor.dtype).name)
        return result

    def __torch_dispatch__(
        self, op: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in LOWERINGS:
            return self.lower(op, args, kwargs, op(*args, **kwargs))
        if op is torch.ops.prim.device.default or op.name().startswith(("aten::sym_", "aten::is_")):
            return op(*args, **kwargs)
        missing = f"no lowering for {op}"
        require(not op._schema.is_mutable, missing)
        require(torch.Tag.nondeterministic_seeded not in op.tags, "it draws random numbers")
        with self:
            if op in decomposition_table:
                result = decomposition_table[op](*args, **kwargs)
            else:
                result = op.decompose(*args, **kwargs)
        require(result is not NotImplemented, missing)
        return result


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    """Traced nodes may share one fake tensor, and values are told apart by identity."""
    return tensor.detach()


def translate(node: Node, symbols: Symbols) -> Builder:
    """ONNX nodes that give what the operator gives at every size, or else `NoLoweringError`.

    They read and write values that have the names of the traced nodes.
    """
    op, expected = node.target, node.meta.get("val")
    require(isinstance(op, torch._ops.OpOverload), "it is not an ATen operator")
    require(tensors_of(expected), "it checks or reads data")
    recorder = _Recorder(Builder(node.name))

    def traced(source: Node) -> Any:
        require("val" in source.meta, "an operand was not traced")
        value = source.meta["val"]
        require(symbols.decide(value), "its sizes or numbers depend on data")
        if isinstance(value, torch.Tensor):
            _require_plain(value)
            value = _fresh(value)
            recorder.bind(value, source.name)
        return value

    require(symbols.decide(expected), "its sizes depend on data")
    with tensors_of(expected)[0].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        args, kwargs = map_arg((node.args, dict(node.kwargs)), traced)
        places = {tensor.device for tensor in tensors_of(expected) if tensor.dim()}
        places |= {tensor.device for tensor in tensors_of((args, kwargs)) if tensor.dim()}
        require(places <= {tensors_of(expected)[0].device}, "it moves data between devices")
        if op in LOWERINGS:
            result = recorder.lower(op, args, kwargs, tree_map_only(torch.Tensor, _fresh, expected))
        else:
            result = _decompose(recorder, op, args, kwargs)

    def finish(name: str, tensor: Any, wanted: torch.Tensor) -> None:
        value = recorder.find(tensor)
        require(value is not None, "opfuse does not compute a result that is used")
        assert value is not None
        _require_plain(wanted)
        require(tensor.dim() == wanted.dim(), "its decomposition gives another shape")
        recorder.builder.name_as(name, recorder.builder.cast(value, wanted.dtype))

    if isinstance(expected, torch.Tensor):
        finish(node.name, result, expected)
    else:
        for user in node.users:
            require(user.target is operator.getitem, "its results are used as a list")
            finish(user.name, result[user.args[1]], expected[user.args[1]])  # type: ignore[index]
    return recorder.builder


def _decompose(recorder: _Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    require(op.namespace in ("aten", "prims"), "it is a custom operator")
    try:
        with recorder:
            return op(*args, **kwargs)
    except (RuntimeError, AssertionError, TypeError) as error:
        # PyTorch's decompositions take less than its kernels do, above all with symbolic sizes.
        raise NoLoweringError(f"its decomposition failed: {error}") from error
