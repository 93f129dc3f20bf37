// opfuse._core: the C++ API for Python. The package's modules put it in Python's terms.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "library_call.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::python {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;
using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype DlpackType(Code code, uint8_t bits) {
  return {static_cast<uint8_t>(code), bits, 1};
}

using TypePair = std::pair<opfuse_dtype, nb::dlpack::dtype>;
constexpr auto kTypes = std::to_array<TypePair>({
    {OPFUSE_BOOL, DlpackType(Code::Bool, 8)},
    {OPFUSE_BF16, DlpackType(Code::Bfloat, 16)},
    {OPFUSE_F16, DlpackType(Code::Float, 16)},
    {OPFUSE_F32, DlpackType(Code::Float, 32)},
    {OPFUSE_F64, DlpackType(Code::Float, 64)},
    {OPFUSE_I8, DlpackType(Code::Int, 8)},
    {OPFUSE_I16, DlpackType(Code::Int, 16)},
    {OPFUSE_I32, DlpackType(Code::Int, 32)},
    {OPFUSE_I64, DlpackType(Code::Int, 64)},
    {OPFUSE_U8, DlpackType(Code::UInt, 8)},
    {OPFUSE_U16, DlpackType(Code::UInt, 16)},
    {OPFUSE_U32, DlpackType(Code::UInt, 32)},
    {OPFUSE_U64, DlpackType(Code::UInt, 64)},
});

// A name, the elements, whether they are on the GPU, and whether they are bf16 given as uint16,
// which is how NumPy exports them.
using Array = nb::ndarray<nb::ro>;
using Arguments = std::vector<std::tuple<std::string, Array, bool, bool>>;

bool IsDense(const Array& array) {
  int64_t stride = 1;
  for (size_t axis = array.ndim(); axis-- > 0; stride *= array.shape_ptr()[axis]) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return array.size() == 0;
  }
  return true;
}

std::vector<Tensor> Views(const Arguments& arguments) {
  std::vector<Tensor> views;
  views.reserve(arguments.size());
  for (const auto& [name, array, on_device, is_bf16] : arguments) {
    const auto refuse = [&](const char* why) {
      const std::string tensor = name.empty() ? std::to_string(views.size()) : "'" + name + "'";
      return Error(OPFUSE_INVALID_INPUT, "tensor " + tensor + why);
    };
    const auto* type = std::ranges::find(kTypes, array.dtype(), &TypePair::second);
    if (type == kTypes.end()) throw refuse(" has a type that opfuse does not take");
    if (!IsDense(array)) throw refuse(" is not contiguous and row-major");
    views.emplace_back(name, is_bf16 ? OPFUSE_BF16 : type->first, array.data(),
                       std::vector(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                       on_device ? OPFUSE_DEVICE : OPFUSE_HOST);
  }
  return views;
}

using Port = std::tuple<std::string, int, std::optional<std::vector<int64_t>>>;

std::vector<Port> Ports(const Tensors& tensors) {
  std::vector<Port> ports;
  for (const opfuse_tensor& view :
       std::span(opfuse_tensors_data(tensors.handle()), tensors.size())) {
    auto& shape = std::get<2>(ports.emplace_back(view.name, view.dtype, std::nullopt));
    if (view.rank >= 0) shape.emplace(view.shape, view.shape + view.rank);
  }
  return ports;
}

// It shares the list's memory, and keeps the list alive.
template <class Framework>
nb::ndarray<Framework> Share(const Tensors& tensors, size_t index, int device_type, int ordinal) {
  const Tensor tensor = tensors[index];
  const bool as_bits = tensor.dtype() == OPFUSE_BF16 && tensor.memory() == OPFUSE_HOST;
  const auto* type =
      std::ranges::find(kTypes, as_bits ? OPFUSE_U16 : tensor.dtype(), &TypePair::first);
  if (type == kTypes.end())
    throw Error(OPFUSE_UNSUPPORTED, "the type of output '" + tensor.name() + "' has no array");
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {const_cast<void*>(tensor.data()),
          shape.size(),
          shape.data(),
          nb::find(tensors),
          nullptr,
          type->second,
          device_type,
          ordinal};
}

void Raise(const std::exception_ptr& thrown, void* /*payload*/) try {
  std::rethrow_exception(thrown);
} catch (const Error& error) {
  if (error.code() == OPFUSE_INTERRUPTED) {
    if (PyErr_CheckSignals() == 0) PyErr_SetNone(PyExc_KeyboardInterrupt);
    return;
  }
  const nb::object types = nb::module_::import_("opfuse._errors").attr("BY_CODE");
  PyErr_Format(types[nb::int_(static_cast<int>(error.code()))].ptr(), "%s", error.what());
}

// Arguments are converted before the GIL is released, and results after it is taken again.
constexpr nb::call_guard<LibraryCall> kUnlocked;

template <auto kMethod>
auto WithInputs(const Model& model, const Options& options, const Arguments& inputs) {
  return (model.*kMethod)(options, Views(inputs)).value();
}

template <auto kMethod>
Tensors OnStream(const Engine& engine, const Arguments& inputs, uintptr_t stream) {
  return (engine.*kMethod)(Views(inputs), std::bit_cast<void*>(stream)).value();
}

void BindTensors(nb::module_& module) {
  nb::class_<Tensors>(module, "Tensors")
      .def("ports", Ports)
      .def("on_host",
           [](const Tensors& tensors, size_t index) {
             return Share<nb::numpy>(tensors, index, nb::device::cpu::value, 0);
           })
      .def("on_device", [](const Tensors& tensors, int ordinal) {
        nb::dict arrays;
        for (size_t i = 0; i < tensors.size(); ++i) {
          arrays[opfuse_tensors_data(tensors.handle())[i].name] =
              Share<nb::array_api>(tensors, i, nb::device::cuda::value, ordinal);
        }
        return arrays;
      });
}

void BindEngine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def(
          "describe", [](const Engine& engine) { return engine.Describe().value(); }, kUnlocked)
      .def(
          "new_context", [](const Engine& engine) { return engine.NewContext().value(); },
          kUnlocked)
      .def(
          "wait", [](const Engine& engine) { engine.Wait().value(); }, kUnlocked)
      .def(
          "reset_state", [](const Engine& engine) { engine.ResetState().value(); }, kUnlocked)
      .def(
          "release_memory", [](const Engine& engine) { engine.ReleaseMemory().value(); }, kUnlocked)
      .def("output_shapes", OnStream<&Engine::OutputShapes>, kUnlocked)
      .def("run", OnStream<&Engine::Run>, kUnlocked)
      .def("run_to_device", OnStream<&Engine::RunToDevice>, kUnlocked)
      .def(
          "run_into",
          [](const Engine& engine, const Arguments& inputs, const Arguments& outputs,
             uintptr_t stream) {
            engine.RunInto(Views(inputs), Views(outputs), std::bit_cast<void*>(stream)).value();
          },
          kUnlocked);
}

void BindModel(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static(
          "load", [](const Path& path) { return Model::Load(path).value(); }, kUnlocked)
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    const std::string_view view(bytes.c_str(), bytes.size());
                    const LibraryCall call;
                    return Model::FromBytes(view.data(), view.size()).value();
                  })
      .def(
          "define",
          [](const Model& model, const std::string& text) { return model.Define(text).value(); },
          kUnlocked)
      .def("describe", [](const Model& model) { return model.Describe().value(); })
      .def(
          "inspect",
          [](const Model& model, const Options& options) { return model.Inspect(options).value(); },
          kUnlocked)
      .def("inputs", [](const Model& model) { return model.Inputs().value(); })
      .def("outputs", [](const Model& model) { return model.Outputs().value(); })
      .def("explain", WithInputs<&Model::Explain>, kUnlocked)
      .def("compare", WithInputs<&Model::Compare>, kUnlocked)
      .def("profile", WithInputs<&Model::Profile>, kUnlocked)
      .def("bench", WithInputs<&Model::Bench>, kUnlocked)
      .def("compile", WithInputs<&Model::Compile>, kUnlocked)
      .def(
          "optimize",
          [](const Model& model, const Path& path, const Options& options) {
            return model.Optimize(path, options).value();
          },
          kUnlocked)
      .def(
          "write_plan",
          [](const Model& model, const Path& path, const Options& options,
             const Arguments& examples) {
            return model.WritePlan(path, options, Views(examples)).value();
          },
          kUnlocked);
}

}  // namespace
}  // namespace opfuse::python

NB_MODULE(_core, module) {
  using namespace opfuse::python;
  nb::register_exception_translator(Raise);
  PrepareLibraryCalls();
  opfuse_set_caller(OPFUSE_CALLER_PYTHON);
  module.attr("version") = opfuse_version();
  module.def("devices", [] { return opfuse::Devices().value(); }, kUnlocked);
  module.def(
      "check_device",
      [](const opfuse::Options& options) { return opfuse::CheckDevice(options).value(); },
      kUnlocked);
  module.def(
      "inspect_file",
      [](const Path& path, const opfuse::Options& options) {
        return opfuse::InspectFile(path, options).value();
      },
      kUnlocked);
  BindTensors(module);
  BindEngine(module);
  BindModel(module);
}
