import json
import os
from typing import Protocol, runtime_checkable

from opfuse import _core
from opfuse._tensors import Port, ports

Path = str | os.PathLike[str]


@runtime_checkable
class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class Model:
    """An ONNX model or a plan file, read and checked once. Functions also take its source."""

    def __init__(self, source: "Source") -> None:
        self._model: _core.Model
        if isinstance(source, Model):
            self._model = source._model
        elif isinstance(source, str | os.PathLike):
            self._model = _core.Model.load(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._model = _core.Model.from_bytes(bytes(source))
        elif isinstance(source, ModelProto):
            self._model = _core.Model.from_bytes(source.SerializeToString())
        else:
            raise TypeError(
                f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
            )

    @property
    def inputs(self) -> list[Port]:
        return ports(self._model.inputs(), json.loads(self._model.describe())["inputs"])

    @property
    def outputs(self) -> list[Port]:
        return ports(self._model.outputs(), json.loads(self._model.describe())["outputs"])

    def define(self, text: str) -> "Model":
        """A copy in which custom operators have bodies: the functions of `text`, in ONNX's text."""
        defined = Model(self)
        defined._model = self._model.define(text)
        return defined


Source = Model | Path | bytes | bytearray | memoryview | ModelProto


def loaded(source: Source) -> _core.Model:
    return Model(source)._model
