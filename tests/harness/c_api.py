"""The C API in this process, for tests that run too many models to start a program for each."""

import ctypes
import functools
import json
import os
import tempfile
from contextlib import ExitStack

from harness import PROGRAM, read_tensors, write_tensors

INVALID_INPUT = 1
UNSUPPORTED = 2


class LibraryError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


@functools.cache
def library():
    loaded = ctypes.CDLL(str(PROGRAM.parents[1] / "lib" / "libopfuse.so"))
    loaded.opfuse_error_message.restype = ctypes.c_char_p
    loaded.opfuse_report_json.restype = ctypes.c_char_p
    loaded.opfuse_tensors_data.restype = ctypes.c_void_p
    loaded.opfuse_tensors_count.restype = ctypes.c_size_t
    return loaded


def call(name, *args):
    function = getattr(library(), f"opfuse_{name}")
    function.restype = ctypes.c_void_p
    encoded = (os.fsencode(a) if isinstance(a, str | os.PathLike) else a for a in args)
    error = ctypes.c_void_p(function(*encoded))
    if error:
        code = library().opfuse_error_code(error)
        message = library().opfuse_error_message(error).decode(errors="replace")
        library().opfuse_error_free(error)
        raise LibraryError(code, message)


class Model(ExitStack):
    """A loaded file with options. Leaving the `with` block frees all that it made."""

    def __init__(self, path, **options):
        super().__init__()
        self.model = self._make("model", "model_load", path)
        self.options = self._make("options", "options_create")
        self.engine = None
        for name, value in options.items():
            call(
                "options_set",
                self.options,
                name,
                (value if isinstance(value, str) else str(value).lower()),
            )

    def run(self, inputs, outputs, has_examples=True):
        """From one folder of ONNX test data to another. Later runs share the first's engine."""
        tensors = self._read(inputs)
        if self.engine is None:
            examples = tensors if has_examples else (None, ctypes.c_size_t())
            self.engine = self._make("engine", "compile", self.model, self.options, *examples)
        results = self._make("tensors", "engine_run", self.engine, *tensors, None)
        call("tensors_write_folder", results, outputs, "pb")

    def explain(self, inputs):
        report = self._make("report", "explain", self.model, self.options, *self._read(inputs))
        return json.loads(library().opfuse_report_json(report))

    def compare(self):
        report = self._make("report", "compare", self.model, self.options, None, ctypes.c_size_t())
        return json.loads(library().opfuse_report_json(report))

    def optimize(self, path):
        self._make("report", "optimize", self.model, self.options, path)

    def _read(self, folder):
        tensors = self._make("tensors", "tensors_create")
        call("tensors_read_folder", tensors, self.model, folder)
        count = library().opfuse_tensors_count(tensors)
        return ctypes.c_void_p(library().opfuse_tensors_data(tensors)), ctypes.c_size_t(count)

    def _make(self, kind, function, *args):
        handle = ctypes.c_void_p()
        call(function, *args, ctypes.byref(handle))
        self.callback(getattr(library(), f"opfuse_{kind}_free"), handle)
        return handle


def run(path, inputs, **options):
    """The outputs for a dict of arrays, by name and in graph order."""
    with tempfile.TemporaryDirectory() as folder, Model(path, **options) as model:
        write_tensors(folder, inputs)
        model.run(folder, folder)
        return read_tensors(folder, "output")
