"""The ways in which a random graph is checked against ONNX Runtime."""

import functools

import onnx

from c_api import LibraryError, Model
from cases import REFUSALS, DiscardError, NotImplemented, run_on_copies
from counted import counted, counted_inputs
from graphs import count_operators, save
from harness import assert_same_tensors, read_tensors, write_tensors

INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def is_valid(path):
    try:
        onnx.checker.check_model(path, full_check=True)
    except INVALID:
        return False
    return True


class Check:
    """Leaves the model, its inputs and the expected outputs in `folder`."""

    def __init__(self, case, device, folder):
        self.case, self.device, self.folder = case, device, folder
        self.path = save(case.model, folder)
        write_tensors(folder, case.inputs)
        try:
            self.expected = run_on_copies(case.model, case.inputs)
        except REFUSALS as refusal:
            raise DiscardError(str(refusal)) from refusal

    def ways(self):
        """Each by its name."""
        ways = {"run": self.run, "unfused": functools.partial(self.run, fuse=False)}
        # Without this, the CPU would skip the passes that prepare opfuse's own kernels.
        ways["generated"] = functools.partial(self.run, products="generated")
        ways["buckets"] = functools.partial(self.run, has_examples=False)
        if self.can_be_counted():
            ways["counts"] = self.run_counted
        ways["optimize"] = self.optimize
        if self.case.upgrade:
            ways["upgrade"] = functools.partial(self.optimize, opset=self.case.upgrade)
        return ways

    def assert_right(self, outputs):
        precision = self.case.precision
        assert_same_tensors(outputs, self.expected, 5 * precision, precision * self.case.scale)

    def run(self, has_examples=True, **options):
        """Without examples, free sizes are padded to a bucket."""
        with Model(self.path, device=self.device, tune=False, **options) as model:
            model.run(self.folder, self.folder, has_examples)
        self.assert_right(read_tensors(self.folder, "output"))

    def can_be_counted(self):
        model = self.case.model
        dims = [dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim]
        names = {dim.dim_param for dim in dims} - {""}
        opset = max(entry.version for entry in model.opset_import if not entry.domain)
        return opset >= 9 and names and all(name.isidentifier() for name in names)

    def run_counted(self):
        folder = self.folder / "counted"
        folder.mkdir(exist_ok=True)
        model = counted(self.case.model)
        inputs = counted_inputs(self.case.model, self.case.inputs, lambda size: size + 3)
        write_tensors(folder, {port.name: inputs[port.name] for port in model.graph.input})
        with Model(save(model, folder), device=self.device, tune=False) as loaded:
            loaded.run(folder, folder, False)
        self.assert_right(read_tensors(folder, "output"))

    def optimize(self, **options):
        """The file is right and valid, and a second run leaves it alone."""
        name = "upgraded" if options else "optimized"
        once, twice = self.folder / f"{name}.onnx", self.folder / f"{name}-again.onnx"
        try:
            with Model(self.path, functions=self.case.functions, **options) as model:
                model.optimize(once)
        except LibraryError as error:
            # ONNX infers no types behind ONNX Runtime's own operators.
            if options and "the type of its input is not known" in str(error):
                return
            raise
        written = onnx.load(once)
        if not is_valid(once) and is_valid(self.path):
            onnx.checker.check_model(once, full_check=True)
        try:
            self.assert_right(run_on_copies(once, self.case.inputs))
        except NotImplemented as refusal:
            # ONNX Runtime has some kernels for older opsets only.
            original = {*count_operators(self.case.model), *self.case.operators}
            added = count_operators(written).keys() - original
            if not options or any(f" for {op}(" in str(refusal) for op in added):
                raise
        with Model(once, functions=self.case.functions) as model:
            model.optimize(twice)
        if once.read_bytes() != twice.read_bytes():
            # An older Reshape to an empty tensor is written as a constant, which may then fold.
            constants = [*written.graph.initializer, *onnx.load(twice).graph.initializer]
            assert any(0 in tensor.dims for tensor in constants), "a second run changes the file"
