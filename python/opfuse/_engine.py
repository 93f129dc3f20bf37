import json
from typing import Any

from opfuse import _core
from opfuse._tensors import Port, Tensors, arguments, choose_stream, host_arrays, ports

Report = dict[str, Any]


def parse(report: str) -> Report:
    parsed: Report = json.loads(report)
    return parsed


class Engine:
    """A compiled model, from `compile`. Threads may share one, and their runs take turns.

    Tensors are NumPy arrays or DLPack tensors: a mapping by name, a list by position, or just one.
    `stream` is a CUDA stream's handle, such as `torch.cuda.Stream().cuda_stream`. By default it is
    the current stream of the tensors' framework.
    """

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._gpu: int | None = self.describe()["ordinal"]

    def describe(self) -> Report:
        """The device, the counts of kernels, and whether a plan file had to be rebuilt."""
        return parse(self._engine.describe())

    def new_context(self) -> "Engine":
        """An engine with the same weights, kernels and tuning, whose runs overlap this one's."""
        return Engine(self._engine.new_context())

    def output_shapes(self, inputs: Tensors, *, stream: int | None = None) -> list[Port]:
        """What `run_into` needs for these inputs."""
        chosen = choose_stream(stream, inputs)
        return ports(
            self._engine.output_shapes(arguments(inputs, self._gpu, chosen), chosen.handle)
        )

    def run(self, inputs: Tensors = None, *, stream: int | None = None) -> dict[str, Any]:
        """Runs, waits, and returns the outputs by name.

        They are NumPy arrays. If an input is on the GPU, they stay there as DLPack tensors.
        """
        chosen = choose_stream(stream, inputs)
        given = arguments(inputs, self._gpu, chosen)
        if self._gpu is None or not any(on_gpu for _, _, on_gpu, _ in given):
            return host_arrays(self._engine.run(given, chosen.handle))
        return self._engine.run_to_device(given, chosen.handle).on_device(self._gpu)

    def run_into(self, inputs: Tensors, outputs: Tensors, *, stream: int | None = None) -> None:
        """Runs into the caller's tensors. If all are on the GPU, it need not wait for `stream`."""
        chosen = choose_stream(stream, outputs, inputs)
        self._engine.run_into(
            arguments(inputs, self._gpu, chosen),
            arguments(outputs, self._gpu, chosen, writes=True),
            chosen.handle,
        )
        # DLPack cannot put a framework's later work behind ours.
        if stream is None and not chosen.is_current:
            self.wait()

    def reset_state(self) -> None:
        """With the option `state`, makes the next run start as the first did."""
        self._engine.reset_state()

    def release_memory(self) -> None:
        """Waits, and frees the GPU memory of an idle engine. The next run loads it again."""
        self._engine.release_memory()

    def wait(self) -> None:
        """Waits for all runs and replays, and raises for a bad index that those did not report."""
        self._engine.wait()
