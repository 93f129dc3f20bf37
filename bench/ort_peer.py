"""Times an ONNX Runtime provider at its best, on PyTorch's tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# For fixed sizes, the fastest of these counts.
VARIANTS = {CUDA: [{}, {"enable_cuda_graph": 1}, {"enable_cuda_graph": 1, "prefer_nhwc": 1}]}


class Session:
    def __init__(self, path: Path, provider: str, options: Mapping[str, object]) -> None:
        if provider not in onnxruntime.get_available_providers():
            raise ValueError(f"this ONNX Runtime has no {provider}")
        precise = {"use_tf32": 0} if provider == CUDA else {}
        self._session = onnxruntime.InferenceSession(
            path, providers=[(provider, {**precise, **options})], enable_fallback=False
        )
        self.input_names = [port.name for port in self._session.get_inputs()]

    def runner(self, inputs: Mapping[str, Tensor]) -> Callable[[], None]:
        """It waits for the result, which stays on the inputs' device. They must outlive it."""
        binding = self._session.io_binding()
        for name, x in inputs.items():
            dtype = torch.empty(0, dtype=x.dtype).numpy().dtype
            binding.bind_input(name, x.device.type, 0, dtype, x.shape, x.data_ptr())
        for port in self._session.get_outputs():
            binding.bind_output(port.name, next(iter(inputs.values())).device.type)
        return lambda: self._session.run_with_iobinding(binding)

    def outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        arrays = {name: x.cpu().numpy() for name, x in inputs.items()}
        return [torch.from_numpy(array) for array in self._session.run(None, arrays)]


def best_us(
    path: Path, provider: str, inputs: list[Tensor], time_us: Callable[[Callable[[], None]], float]
) -> float:
    times = []
    for options in VARIANTS.get(provider, [{}]):
        try:
            session = Session(path, provider, options)
            run = session.runner(dict(zip(session.input_names, inputs, strict=True)))
            run()
            run()  # This one records its CUDA graph.
            times.append(time_us(run))
        except Exception:  # A model with nodes on the CPU has no CUDA graph.
            if not options:
                raise
    return min(times)
