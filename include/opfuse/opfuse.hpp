// opfuse for C++17 and later: a header-only wrapper of opfuse.h, which has the details.
//
//   auto model = opfuse::Model::Load("model.onnx").value();
//   auto engine = model.Compile({{"precision", "tf32"}}).value();
//   auto outputs = engine.Run({opfuse::Tensor::OnHost("x", x.data(), {1024, 8192})}).value();
//   const float* y = outputs[0].data<float>();
//
// Nothing here throws except Result::value(), on a failure that was not checked.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "opfuse/opfuse.h"

namespace opfuse {

class Error : public std::runtime_error {
 public:
  Error(opfuse_code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  opfuse_code code() const { return code_; }

 private:
  opfuse_code code_;
};

// A value, or the error that took its place.
template <class T = std::monostate>
class [[nodiscard]] Result {
 public:
  Result(T value) : state_(std::move(value)) {}      // NOLINT(google-explicit-constructor)
  Result(Error error) : state_(std::move(error)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return state_.index() == 0; }
  explicit operator bool() const { return ok(); }
  const Error& error() const { return std::get<Error>(state_); }

  T& value() & {
    if (!ok()) throw Error(error());
    return std::get<T>(state_);
  }
  T value() && { return std::move(value()); }
  T* operator->() { return &value(); }
  T& operator*() & { return value(); }

 private:
  std::variant<T, Error> state_;
};

// Names and values, such as {{"device", "cuda:1"}, {"dim", "batch=8"}}.
using Options = std::vector<std::pair<std::string, std::string>>;

// One JSON object.
using Report = std::string;

template <class T>
constexpr opfuse_dtype DTypeOf() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "give the dtype for other types");
  if (std::is_same_v<T, bool>) return OPFUSE_BOOL;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? OPFUSE_F32 : OPFUSE_F64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? OPFUSE_I8 : OPFUSE_U8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? OPFUSE_I16 : OPFUSE_U16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? OPFUSE_I32 : OPFUSE_U32;
  return std::is_signed_v<T> ? OPFUSE_I64 : OPFUSE_U64;
}

// A view of a dense row-major tensor. It does not own the elements.
class Tensor {
 public:
  Tensor(std::string name, opfuse_dtype dtype, const void* data, std::vector<int64_t> shape,
         opfuse_memory memory)
      : name_(std::move(name)),
        dtype_(dtype),
        data_(data),
        shape_(std::move(shape)),
        memory_(memory) {}

  template <class T>
  static Tensor OnHost(std::string name, const T* data, std::vector<int64_t> shape) {
    return {std::move(name), DTypeOf<T>(), data, std::move(shape), OPFUSE_HOST};
  }
  template <class T>
  static Tensor OnDevice(std::string name, const T* data, std::vector<int64_t> shape) {
    return {std::move(name), DTypeOf<T>(), data, std::move(shape), OPFUSE_DEVICE};
  }

  const std::string& name() const { return name_; }
  opfuse_dtype dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  opfuse_memory memory() const { return memory_; }
  // Null if the elements are not of type T.
  template <class T = void>
  const T* data() const {
    if constexpr (!std::is_void_v<T>) {
      if (dtype_ != DTypeOf<T>()) return nullptr;
    }
    return static_cast<const T*>(data_);
  }

  opfuse_tensor c_view() const {
    return {name_.c_str(), const_cast<void*>(data_),
            shape_.data(), static_cast<int32_t>(shape_.size()),
            dtype_,        memory_};
  }

 private:
  std::string name_;
  opfuse_dtype dtype_;
  const void* data_;
  std::vector<int64_t> shape_;
  opfuse_memory memory_;
};

namespace detail {

inline Result<> Checked(opfuse_error* error) {
  if (error == nullptr) return std::monostate();
  const std::unique_ptr<opfuse_error, void (*)(opfuse_error*)> owned(error, opfuse_error_free);
  return Error(opfuse_error_code(error), opfuse_error_message(error));
}

// Makes a T from the handle that `call` gives back.
template <class T, class Handle, class Call>
Result<T> Make(void (*free)(Handle*), const Call& call) {
  Handle* handle = nullptr;
  if (const Result<> status = Checked(call(&handle)); !status) return status.error();
  return T(std::shared_ptr<Handle>(handle, free));
}

template <class Call>
Result<Report> MakeReport(const Call& call) {
  auto report = Make<std::shared_ptr<opfuse_report>>(opfuse_report_free, call);
  if (!report) return report.error();
  return Report(opfuse_report_json(report->get()));
}

template <class Call>
opfuse_error* WithOptions(const Options& options, const Call& call) {
  opfuse_options* handle = nullptr;
  if (opfuse_error* error = opfuse_options_create(&handle)) return error;
  const std::unique_ptr<opfuse_options, void (*)(opfuse_options*)> owned(handle,
                                                                         opfuse_options_free);
  for (const auto& [name, value] : options) {
    if (opfuse_error* error = opfuse_options_set(handle, name.c_str(), value.c_str())) return error;
  }
  return call(handle);
}

inline void AddCViews(const std::vector<Tensor>& tensors, std::vector<opfuse_tensor>& views) {
  for (const Tensor& tensor : tensors) views.push_back(tensor.c_view());
}

inline std::vector<opfuse_tensor> CViews(const std::vector<Tensor>& tensors) {
  std::vector<opfuse_tensor> views;
  AddCViews(tensors, views);
  return views;
}

}  // namespace detail

class Model;

// Named tensors in memory that the list owns. Copies share the list.
class Tensors {
 public:
  explicit Tensors(std::shared_ptr<opfuse_tensors> handle) : handle_(std::move(handle)) {}
  static Result<Tensors> Create() {
    return detail::Make<Tensors>(opfuse_tensors_free, opfuse_tensors_create);
  }

  const opfuse_tensors* handle() const { return handle_.get(); }
  size_t size() const { return opfuse_tensors_count(handle_.get()); }
  Tensor operator[](size_t index) const {
    const opfuse_tensor& view = opfuse_tensors_data(handle_.get())[index];
    return {view.name,
            static_cast<opfuse_dtype>(view.dtype),
            view.data,
            {view.shape, view.shape + (view.rank < 0 ? 0 : view.rank)},
            static_cast<opfuse_memory>(view.memory)};
  }
  std::vector<Tensor> views() const {
    std::vector<Tensor> all;
    all.reserve(size());
    for (size_t i = 0; i < size(); ++i) all.push_back((*this)[i]);
    return all;
  }

  Result<> ReadFile(const std::string& name, const std::string& path) {
    return detail::Checked(opfuse_tensors_read_file(handle_.get(), name.c_str(), path.c_str()));
  }
  Result<> ReadInput(const Model& model, const std::string& name, const std::string& value);
  Result<> ReadFolder(const Model& model, const std::string& folder);
  Result<> WriteOutputs(const Model& model, const Options& options, const std::string& folder,
                        const std::string& format = "pb") const;
  Result<> FillRandom(const Model& model, const Options& options = {});
  Result<> WriteFolder(const std::string& folder, const std::string& format = "pb") const {
    return detail::Checked(
        opfuse_tensors_write_folder(handle_.get(), folder.c_str(), format.c_str()));
  }
  Result<Report> Describe() const {
    return detail::MakeReport(
        [&](auto out) { return opfuse_tensors_describe(handle_.get(), out); });
  }

 private:
  std::shared_ptr<opfuse_tensors> handle_;
};

// `stream` is a cudaStream_t.
class Engine {
 public:
  explicit Engine(std::shared_ptr<opfuse_engine> handle) : handle_(std::move(handle)) {}

  Result<Engine> NewContext() const {
    return detail::Make<Engine>(opfuse_engine_free, [&](auto out) {
      return opfuse_engine_new_context(handle_.get(), out);
    });
  }

  Result<Tensors> Run(const std::vector<Tensor>& inputs, void* stream = nullptr) const {
    return Call(opfuse_engine_run, inputs, stream);
  }
  Result<Tensors> RunToDevice(const std::vector<Tensor>& inputs, void* stream = nullptr) const {
    return Call(opfuse_engine_run_to_device, inputs, stream);
  }
  Result<> RunInto(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                   void* stream = nullptr) const {
    thread_local std::vector<opfuse_tensor> views;  // Kept, so that a call allocates nothing.
    views.clear();
    detail::AddCViews(inputs, views);
    detail::AddCViews(outputs, views);
    return detail::Checked(opfuse_engine_run_into(handle_.get(), views.data(), inputs.size(),
                                                  views.data() + inputs.size(), outputs.size(),
                                                  stream));
  }
  // `place(position, output)` sets the data and the memory of an opfuse_tensor, or throws.
  template <class Place>
  Result<> RunPlacing(const std::vector<Tensor>& inputs, const Place& place,
                      void* stream = nullptr) const {
    struct Placing {
      const Place& place;
      std::exception_ptr thrown;
    } placing{place, nullptr};
    const auto ask = [](void* argument, size_t position, opfuse_tensor* output) {
      auto& own = *static_cast<Placing*>(argument);
      try {
        own.place(position, *output);
      } catch (...) {
        own.thrown = std::current_exception();
      }
      return own.thrown ? 1 : 0;
    };
    Result<> result = detail::Checked(opfuse_engine_run_placing(
        handle_.get(), detail::CViews(inputs).data(), inputs.size(), ask, &placing, stream));
    if (placing.thrown) std::rethrow_exception(placing.thrown);
    return result;
  }
  Result<Tensors> OutputShapes(const std::vector<Tensor>& inputs, void* stream = nullptr) const {
    return Call(opfuse_engine_output_shapes, inputs, stream);
  }
  Result<> Wait() const { return detail::Checked(opfuse_engine_wait(handle_.get())); }
  Result<> ResetState() const { return detail::Checked(opfuse_engine_reset_state(handle_.get())); }
  Result<> ReleaseMemory() const {
    return detail::Checked(opfuse_engine_release_memory(handle_.get()));
  }
  Result<Report> Describe() const {
    return detail::MakeReport([&](auto out) { return opfuse_engine_describe(handle_.get(), out); });
  }

 private:
  Result<Tensors> Call(decltype(opfuse_engine_run) function, const std::vector<Tensor>& inputs,
                       void* stream) const {
    return detail::Make<Tensors>(opfuse_tensors_free, [&](auto out) {
      return function(handle_.get(), detail::CViews(inputs).data(), inputs.size(), stream, out);
    });
  }

  std::shared_ptr<opfuse_engine> handle_;
};

class Model {
 public:
  explicit Model(std::shared_ptr<opfuse_model> handle) : handle_(std::move(handle)) {}
  static Result<Model> Load(const std::string& path) {
    return detail::Make<Model>(opfuse_model_free,
                               [&](auto out) { return opfuse_model_load(path.c_str(), out); });
  }
  static Result<Model> FromBytes(const void* bytes, size_t size) {
    return detail::Make<Model>(opfuse_model_free,
                               [&](auto out) { return opfuse_model_load_bytes(bytes, size, out); });
  }

  const opfuse_model* handle() const { return handle_.get(); }

  Result<Model> Define(const std::string& text) const {
    return detail::Make<Model>(opfuse_model_free, [&](auto out) {
      return opfuse_model_define(handle(), text.c_str(), out);
    });
  }

  Result<Tensors> Inputs() const {
    return detail::Make<Tensors>(opfuse_tensors_free,
                                 [&](auto out) { return opfuse_model_inputs(handle(), out); });
  }
  Result<Tensors> Outputs() const {
    return detail::Make<Tensors>(opfuse_tensors_free,
                                 [&](auto out) { return opfuse_model_outputs(handle(), out); });
  }

  Result<Report> Describe() const {
    return detail::MakeReport([&](auto out) { return opfuse_model_describe(handle(), out); });
  }

  Result<Report> Inspect(const Options& options = {}) const {
    return detail::MakeReport([&](auto out) {
      return detail::WithOptions(options,
                                 [&](auto set) { return opfuse_inspect(handle(), set, out); });
    });
  }
  Result<Report> Optimize(const std::string& path, const Options& options = {}) const {
    return detail::MakeReport([&](auto out) {
      return detail::WithOptions(
          options, [&](auto set) { return opfuse_optimize(handle(), set, path.c_str(), out); });
    });
  }
  Result<Report> Explain(const Options& options = {},
                         const std::vector<Tensor>& inputs = {}) const {
    return detail::MakeReport(
        [&](auto out) { return this->Call(opfuse_explain, options, inputs, out); });
  }
  Result<Report> Compare(const Options& options = {},
                         const std::vector<Tensor>& inputs = {}) const {
    return detail::MakeReport(
        [&](auto out) { return this->Call(opfuse_compare, options, inputs, out); });
  }
  Result<Report> Profile(const Options& options = {},
                         const std::vector<Tensor>& inputs = {}) const {
    return detail::MakeReport(
        [&](auto out) { return this->Call(opfuse_profile, options, inputs, out); });
  }
  Result<Report> Bench(const Options& options = {}, const std::vector<Tensor>& inputs = {}) const {
    return detail::MakeReport(
        [&](auto out) { return this->Call(opfuse_bench, options, inputs, out); });
  }
  Result<Engine> Compile(const Options& options = {},
                         const std::vector<Tensor>& examples = {}) const {
    return detail::Make<Engine>(opfuse_engine_free, [&](auto out) {
      return this->Call(opfuse_compile, options, examples, out);
    });
  }
  Result<Engine> CompileWithAllocator(const opfuse_allocator& allocator,
                                      const Options& options = {},
                                      const std::vector<Tensor>& examples = {}) const {
    return detail::Make<Engine>(opfuse_engine_free, [&](auto out) {
      return detail::WithOptions(options, [&](auto set) {
        if (opfuse_error* error = opfuse_options_set_allocator(set, &allocator)) return error;
        return opfuse_compile(handle(), set, detail::CViews(examples).data(), examples.size(), out);
      });
    });
  }
  Result<Report> WritePlan(const std::string& path, const Options& options = {},
                           const std::vector<Tensor>& examples = {}) const {
    return detail::MakeReport([&](auto out) {
      return detail::WithOptions(options, [&](auto set) {
        return opfuse_write_plan(handle(), set, detail::CViews(examples).data(), examples.size(),
                                 path.c_str(), out);
      });
    });
  }

 private:
  template <class Function, class Out>
  opfuse_error* Call(Function function, const Options& options, const std::vector<Tensor>& inputs,
                     Out out) const {
    return detail::WithOptions(options, [&](auto set) {
      return function(handle(), set, detail::CViews(inputs).data(), inputs.size(), out);
    });
  }

  std::shared_ptr<opfuse_model> handle_;
};

inline Result<> Tensors::ReadFolder(const Model& model, const std::string& folder) {
  return detail::Checked(opfuse_tensors_read_folder(handle_.get(), model.handle(), folder.c_str()));
}

inline Result<> Tensors::ReadInput(const Model& model, const std::string& name,
                                   const std::string& value) {
  return detail::Checked(
      opfuse_tensors_read_input(handle_.get(), model.handle(), name.c_str(), value.c_str()));
}

inline Result<> Tensors::WriteOutputs(const Model& model, const Options& options,
                                      const std::string& folder, const std::string& format) const {
  return detail::Checked(detail::WithOptions(options, [&](auto set) {
    return opfuse_tensors_write_outputs(handle_.get(), model.handle(), set, folder.c_str(),
                                        format.c_str());
  }));
}

inline Result<> Tensors::FillRandom(const Model& model, const Options& options) {
  return detail::Checked(detail::WithOptions(options, [&](auto set) {
    return opfuse_tensors_fill_random(handle_.get(), model.handle(), set);
  }));
}

inline Result<Report> InspectFile(const std::string& path, const Options& options = {}) {
  return detail::MakeReport([&](auto out) {
    return detail::WithOptions(
        options, [&](auto set) { return opfuse_inspect_file(path.c_str(), set, out); });
  });
}

inline Result<Report> Devices() { return detail::MakeReport(opfuse_devices); }

// A warning for the user if the device `auto` falls to the CPU, and otherwise an empty string.
inline Result<std::string> CheckDevice(const Options& options = {}) {
  opfuse_error* warning = nullptr;
  const Result<> status = detail::Checked(
      detail::WithOptions(options, [&](auto set) { return opfuse_check_device(set, &warning); }));
  if (!status) return status.error();
  const Result<> warned = detail::Checked(warning);
  return std::string(warned ? "" : warned.error().what());
}

}  // namespace opfuse
