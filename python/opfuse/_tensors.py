"""Arrays and DLPack tensors, to and from the library."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opfuse import _core
from opfuse._errors import InvalidInputError

# By name or by position. A lone tensor is the first.
Tensors = Mapping[str, Any] | Sequence[Any] | Any
Argument = tuple[str, object, bool, bool]

# By opfuse_dtype.
_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in enumerate(
        ["", "f4", "u1", "i1", "u2", "i2", "i4", "i8", "", "?", "f2", "f8", "u4", "u8"]
    )
    if name
}
_BF16 = _DTYPES[16] = np.dtype(ml_dtypes.bfloat16)

# DLPack's numbers for ordinary and pinned memory, and for CUDA's own and managed memory.
_ON_HOST, _ON_GPU = (1, 3), (2, 13)
_DEFAULT_STREAM = 1


class Port(NamedTuple):
    """An input or an output. None stands for a free size, an unknown rank or no number type."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | None, ...] | None


def ports(tensors: _core.Tensors) -> list[Port]:
    return [
        Port(
            name,
            _DTYPES.get(dtype),
            None if shape is None else tuple(None if size < 0 else size for size in shape),
        )
        for name, dtype, shape in tensors.ports()
    ]


def host_arrays(tensors: _core.Tensors) -> dict[str, Any]:
    return {
        name: tensors.on_host(index).view(_DTYPES[dtype])
        for index, (name, dtype, _) in enumerate(tensors.ports())
    }


def _named(tensors: Tensors) -> list[tuple[str, Any]]:
    if isinstance(tensors, Mapping):
        return list(tensors.items())
    if tensors is None:
        return []
    return [
        ("", tensor) for tensor in (tensors if isinstance(tensors, list | tuple) else [tensors])
    ]


def _is_dlpack(tensor: object) -> bool:
    return hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray)


def first_gpu(tensors: Tensors) -> int | None:
    places = (tensor.__dlpack_device__() for _, tensor in _named(tensors) if _is_dlpack(tensor))
    return next((ordinal for kind, ordinal in places if kind in _ON_GPU), None)


def _from_numpy(label: str, value: object, writes: bool) -> tuple[object, bool, bool]:
    array = np.asarray(value, order="C")
    if array.dtype not in _DTYPES.values():
        raise InvalidInputError(f"{label} has the type {array.dtype}, which opfuse does not take")
    if writes and not (np.may_share_memory(array, value) or array.size == 0):
        raise InvalidInputError(f"{label} is an output, so it must be a contiguous array")
    if writes and not array.flags.writeable:
        raise InvalidInputError(f"{label} is an output, but it is read-only")
    is_bf16 = array.dtype == _BF16
    return array.view(np.uint16) if is_bf16 else array, False, is_bf16


def _from_dlpack(
    label: str, tensor: Any, gpu: int | None, stream: int
) -> tuple[object, bool, bool]:
    kind, ordinal = tensor.__dlpack_device__()
    if kind in _ON_HOST:
        return tensor.__dlpack__(), False, False
    if kind not in _ON_GPU:
        raise InvalidInputError(f"{label} is on a device that is neither the host nor a CUDA GPU")
    if ordinal != gpu:
        wanted = "in host memory" if gpu is None else f"on cuda:{gpu} or the host"
        raise InvalidInputError(f"{label} is on cuda:{ordinal}, and must be {wanted}")
    # Its library makes `stream` wait for the work that it has enqueued.
    return tensor.__dlpack__(stream=stream or _DEFAULT_STREAM), True, False


def arguments(
    tensors: Tensors, gpu: int | None = None, stream: int = 0, writes: bool = False
) -> list[Argument]:
    """Only a NumPy input that is not contiguous is copied."""
    converted: list[Argument] = []
    for name, tensor in _named(tensors):
        label = f"tensor {name or len(converted)!r}"
        if _is_dlpack(tensor):
            converted.append((name, *_from_dlpack(label, tensor, gpu, stream)))
        else:
            converted.append((name, *_from_numpy(label, tensor, writes)))
    return converted
