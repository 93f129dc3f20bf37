"""The CUDA stream on which a tensor's framework will next read or write it."""

import sys
from typing import Any


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def current_stream(tensor: Any) -> int | None:
    """For a tensor on a GPU. None if its framework does not tell."""
    if is_torch(tensor):
        # torch.cuda.current_stream takes microseconds to make its object.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(tensor.get_device()))
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(tensor, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(tensor.device.id).ptr)
    return None


def keep_for_stream(tensor: Any, stream: int) -> None:
    """Stops PyTorch from reusing a tensor's memory while `stream` has work that may read it."""
    cuda = sys.modules["torch"].cuda
    tensor.record_stream(cuda.ExternalStream(stream) if stream else cuda.default_stream())
