"""Arrays and DLPack tensors, to and from the library."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opfuse import _core
from opfuse._errors import InvalidInputError
from opfuse._streams import current_stream, is_torch, keep_for_stream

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
# Its numbers for CUDA's default stream, and for a producer that need order nothing.
_DEFAULT_STREAM, _NO_STREAM = 1, -1


Shape = tuple[int | None, ...] | None
Dims = tuple[int | str, ...] | None


class _PortFields(NamedTuple):
    name: str
    dtype: np.dtype[Any] | None
    shape: Shape


class Port(_PortFields):
    """An input or an output. None stands for a free size, an unknown rank or no number type.

    `dims` is its shape with each free size by the name that the option `dim` takes.
    """

    dims: Dims = None

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, dims={self.dims})"


def ports(tensors: _core.Tensors, described: Sequence[Mapping[str, Any]] = ()) -> list[Port]:
    """`described` has the same ports as a report gives them, where they have free sizes."""
    listed = []
    for index, (name, dtype, shape) in enumerate(tensors.ports()):
        sizes = None if shape is None else tuple(None if size < 0 else size for size in shape)
        listed.append(port := Port(name, _DTYPES.get(dtype), sizes))
        if shape is not None:
            port.dims = tuple(described[index]["shape"] if described else shape)
    return listed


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


def _one_of_each_type_on_gpu(*groups: Tensors) -> list[Any]:
    found: dict[type, Any] = {}
    for tensors in groups:
        for _, tensor in _named(tensors):
            if type(tensor) in found or not _is_dlpack(tensor):
                continue
            if tensor.is_cuda if is_torch(tensor) else tensor.__dlpack_device__()[0] in _ON_GPU:
                found[type(tensor)] = tensor
    return list(found.values())


def first_gpu(tensors: Tensors) -> int | None:
    on_gpu = _one_of_each_type_on_gpu(tensors)
    return on_gpu[0].__dlpack_device__()[1] if on_gpu else None


class Stream(NamedTuple):
    handle: int = 0
    is_current: bool = False  # In the frameworks of all the tensors.


_ON_DEFAULT = Stream()


def choose_stream(asked: int | None, *groups: Tensors) -> Stream:
    """Unless one is asked for, the current stream of the first tensor whose framework tells it."""
    if asked is not None:
        return Stream(asked)
    streams = list(map(current_stream, _one_of_each_type_on_gpu(*groups)))
    handle = next((stream for stream in streams if stream is not None), 0)
    return Stream(handle, all(stream == handle for stream in streams))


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


def _capsule(tensor: Any, writes: bool, **order: int) -> object:
    # Only DLPack 1.0 has read-only tensors, so without it a producer refuses those as outputs.
    if not writes:
        try:
            return tensor.__dlpack__(max_version=(1, 0), **order)
        except TypeError:  # From an older producer.
            pass
    return tensor.__dlpack__(**order)


def _from_dlpack(
    label: str, tensor: Any, gpu: int | None, stream: Stream, writes: bool
) -> tuple[object, bool, bool]:
    kind, ordinal = tensor.__dlpack_device__()
    on_gpu = kind in _ON_GPU
    if not on_gpu and kind not in _ON_HOST:
        raise InvalidInputError(f"{label} is on a device that is neither the host nor a CUDA GPU")
    if on_gpu and ordinal != gpu:
        wanted = "in host memory" if gpu is None else f"on cuda:{gpu} or the host"
        raise InvalidInputError(f"{label} is on cuda:{ordinal}, and must be {wanted}")
    # PyTorch exports the memory of a lazily negated view, and drops the sign.
    if is_torch(tensor) and tensor.is_neg():
        if writes:
            raise InvalidInputError(f"{label} is an output, but its negative bit is set")
        tensor = tensor.resolve_neg()
        if on_gpu and not stream.is_current:
            keep_for_stream(tensor, stream.handle)
    # Its library makes the stream wait for the work that it has enqueued.
    order = {"stream": _NO_STREAM if stream.is_current else stream.handle or _DEFAULT_STREAM}
    try:
        return _capsule(tensor, writes, **(order if on_gpu else {})), on_gpu, False
    except BufferError as error:
        role = "written" if writes else "read"
        raise InvalidInputError(f"{label} cannot be {role} through DLPack: {error}") from error


def _plain_capsule(torch: Any, tensor: Any, gpu: int | None) -> object | None:
    """What PyTorch's `__dlpack__` gives, in a tenth of its time, unless that has more to do."""
    if tensor.requires_grad or tensor.is_neg() or tensor.is_conj():
        return None
    if tensor.layout is not torch.strided:
        return None
    if not (tensor.get_device() == gpu if tensor.is_cuda else tensor.is_cpu):
        return None
    try:
        capsule: object = torch.to_dlpack(tensor)
    except BufferError:
        return None
    return capsule


def arguments(
    tensors: Tensors, gpu: int | None = None, stream: Stream = _ON_DEFAULT, writes: bool = False
) -> list[Argument]:
    """Only a NumPy input that is not contiguous, or a negated view of PyTorch's, is copied."""
    converted: list[Argument] = []
    torch = sys.modules.get("torch")
    # PyTorch has one current stream, so one tensor puts ours behind the work on all.
    is_behind_torch = stream.is_current
    for name, tensor in _named(tensors):
        if torch is not None and type(tensor) is torch.Tensor:
            on_gpu = tensor.is_cuda
            if (is_behind_torch or not on_gpu) and (capsule := _plain_capsule(torch, tensor, gpu)):
                converted.append((name, capsule, on_gpu, False))
                continue
            is_behind_torch |= on_gpu
        label = f"tensor {name or len(converted)!r}"
        if _is_dlpack(tensor):
            converted.append((name, *_from_dlpack(label, tensor, gpu, stream, writes)))
        else:
            converted.append((name, *_from_numpy(label, tensor, writes)))
    return converted
