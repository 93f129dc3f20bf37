"""The ONNX model of a region."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from onnx import TensorProto, ValueInfoProto, helper

import opfuse
from opfuse.torch._builder import DTYPES, OPSET, Builder, Value, raw_bytes
from opfuse.torch._sizes import expression

_PAGE = 4096


class Port(NamedTuple):
    """A traced tensor, which the model takes or gives with its axes in the order of memory."""

    name: str
    dtype: torch.dtype
    shape: list[Any]
    strides: list[Any]
    order: list[int]

    @property
    def stored_shape(self) -> list[Any]:
        return [self.shape[axis] for axis in self.order]


class RegionModel:
    """Its inputs are the ports, and then an empty tensor for each of `carried`.

    Its outputs are the ports, and then an int32 scalar if `checks_indices`.
    """

    def __init__(
        self, translations: Sequence[Builder], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> None:
        self._size_names: dict[sympy.Expr, str] = {}
        head, tail = Builder("/inputs"), Builder("/outputs")
        self._inputs = [self._take(head, port) for port in inputs]
        self._outputs = [self._give(tail, port) for port in outputs]
        self.carried: list[sympy.Symbol] = []
        for symbol in sorted(set().union(*(part.symbols for part in translations)), key=str):
            self._define(head, symbol, inputs)
        faults = [fault for part in translations for fault in part.faults]
        self.checks_indices = bool(faults)
        if faults:
            # Only a gather can fail a run without a wait for its result.
            index = tail.fold("Max", [tail.constant(0, torch.int32), *faults])
            check = tail.op("Gather", tail.constant([0], torch.int32), index)
            self._outputs.append(helper.make_tensor_value_info(check.name, TensorProto.INT32, []))
        self._nodes = [node for part in (head, *translations, tail) for node in part.nodes]

    def _declare(self, name: str, port: Port) -> ValueInfoProto:
        sizes = [
            int(size)
            if size.is_number
            else self._size_names.setdefault(size, f"size{len(self._size_names)}")
            for size in map(expression, port.stored_shape)
        ]
        return helper.make_tensor_value_info(name, DTYPES[port.dtype], sizes)

    def _take(self, g: Builder, port: Port) -> ValueInfoProto:
        stored = Value(f"{port.name}/stored", port.dtype, port.stored_shape)
        g.name_as(port.name, g.permute(stored, [*map(port.order.index, range(stored.rank))]))
        return self._declare(stored.name, port)

    def _give(self, g: Builder, port: Port) -> ValueInfoProto:
        name = f"{port.name}/stored"
        g.name_as(name, g.permute(Value(port.name, port.dtype, port.shape), port.order))
        return self._declare(name, port)

    def _define(self, g: Builder, symbol: sympy.Symbol, inputs: Sequence[Port]) -> None:
        def size_of(name: str, axis: int) -> Value:
            shape = g.op("Shape", Value(name, torch.int64))
            return g.op("Gather", shape, g.constant(axis, torch.int64))

        for port in inputs:
            if symbol in (sizes := [expression(size) for size in port.shape]):
                g.name_as(symbol.name, size_of(port.name, sizes.index(symbol)))
                return
        # opfuse plans by shapes, so a number travels as a difference of an empty tensor's sizes.
        name = f"{symbol}/carrier"
        shape: list[int | str] = [0, f"{symbol}_plus", f"{symbol}_minus"]
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        g.name_as(symbol.name, g.op("Sub", size_of(name, 1), size_of(name, 2)))
        self.carried.append(symbol)

    def load(self, weights: dict[str, torch.Tensor]) -> opfuse.Model:
        # Weights go in a file of their own, as a message holds at most 2 GB.
        with tempfile.TemporaryDirectory() as folder:
            initializers = []
            with (Path(folder) / "weights").open("wb") as file:
                for name, weight in weights.items():
                    offset = file.seek(-file.tell() % _PAGE, 1)
                    tensor = TensorProto(
                        name=name, data_type=DTYPES[weight.dtype], dims=weight.shape
                    )
                    if length := file.write(raw_bytes(weight)):
                        tensor.data_location = TensorProto.EXTERNAL
                        place = {"location": "weights", "offset": offset, "length": length}
                        for key, value in place.items():
                            tensor.external_data.add(key=key, value=str(value))
                    initializers.append(tensor)
            graph = helper.make_graph(
                self._nodes, "region", self._inputs, self._outputs, initializers
            )
            model = helper.make_model_gen_version(
                graph, opset_imports=[helper.make_opsetid("", OPSET)]
            )
            path = Path(folder) / "model.onnx"
            path.write_bytes(model.SerializeToString())
            return opfuse.Model(path)
