"""Runs a model in opfuse and in onnx, ONNX Runtime and PyTorch, loaded in the order given.

Usage: one_process.py LIBRARY DEVICE FOLDER opfuse|others...
FOLDER holds model.onnx and x.npy, and gets each one's result. Nothing that brings a C++ runtime
is imported before its turn.
"""

import ctypes
import sys
from pathlib import Path


def run_opfuse(library_path, device, folder):
    library = ctypes.CDLL(library_path)

    def call(name, *args):
        function = getattr(library, f"opfuse_{name}")
        function.restype = ctypes.c_void_p
        if error := function(*args):
            library.opfuse_error_message.restype = ctypes.c_char_p
            raise RuntimeError(library.opfuse_error_message(ctypes.c_void_p(error)).decode())

    def make(name, *args):
        handle = ctypes.c_void_p()
        call(name, *args, ctypes.byref(handle))
        return handle

    # An exception thrown inside the library must be caught there, whichever runtime came first.
    try:
        make("model_load", bytes(folder / "absent.onnx"))
    except RuntimeError as error:
        print(error)

    options, inputs = make("options_create"), make("tensors_create")
    call("options_set", options, b"device", device.encode())
    call("tensors_read_file", inputs, b"x", bytes(folder / "x.npy"))
    library.opfuse_tensors_data.restype = ctypes.c_void_p
    given = ctypes.c_void_p(library.opfuse_tensors_data(inputs)), ctypes.c_size_t(1)
    model = make("model_load", bytes(folder / "model.onnx"))
    make("optimize", model, options, bytes(folder / "optimized.onnx"))
    outputs = make("engine_run", make("compile", model, options, *given), *given, None)
    call("tensors_write_folder", outputs, bytes(folder), b"npy")
    (folder / "output_0.npy").replace(folder / "opfuse.npy")


def run_others(device, folder):
    import numpy as np
    import onnx
    import onnxruntime
    import torch

    x, path = np.load(folder / "x.npy"), folder / "model.onnx"
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.save(folder / "onnxruntime.npy", session.run(None, {"x": x})[0])
    device = device if torch.cuda.is_available() else "cpu"
    arrays = [x, *map(onnx.numpy_helper.to_array, model.graph.initializer)]
    x, w, b, d = (torch.tensor(array, device=device) for array in arrays)
    np.save(folder / "torch.npy", (torch.relu(x @ w.T + b) / d).cpu().numpy())


if __name__ == "__main__":
    library, device, folder, *order = sys.argv[1:]
    for turn in order:
        if turn == "opfuse":
            run_opfuse(library, device, Path(folder))
        else:
            run_others(device, Path(folder))
