#include <algorithm>
#include <chrono>

#include "diagnostics/reports/engine_reports.h"
#include "diagnostics/reports/inspect_report.h"
#include "diagnostics/reports/reports.h"
#include "engine/inputs/fetch.h"
#include "engine/inputs/read_files.h"
#include "frontend/tensors/tensor_files.h"
#include "opfuse/opfuse.h"
#include "support/error.h"
#include "support/fork.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"

// NOLINTBEGIN(readability-identifier-naming)
struct opfuse_error {
  opfuse_code code;
  std::string message;
};

struct opfuse_report {
  std::string json;
};

struct opfuse_options {
  opf::Settings settings;
  std::shared_ptr<const opf::DeviceAllocator> allocator;
};

struct opfuse_model {
  opf::PlanFile plan;
  double load_s = 0;
};

struct opfuse_engine : opf::LoadedEngine {
  using LoadedEngine::LoadedEngine;
};

struct opfuse_tensors {
  std::vector<opf::NamedTensor> owned;
  opfuse_memory memory = OPFUSE_HOST;
  std::vector<opfuse_tensor> views;

  const std::vector<opf::NamedTensor>& OnHost() const {
    if (memory == OPFUSE_HOST) return owned;
    throw opf::InvalidInput("the tensors are in GPU memory, where host memory is needed");
  }

  // Replaces a tensor of the same name.
  void Put(opf::NamedTensor named) {
    OnHost();
    std::erase_if(owned, [&](const auto& old) { return old.name == named.name; });
    owned.push_back(std::move(named));
    Refresh();
  }

  void Refresh() {
    views.clear();
    for (const auto& [name, tensor] : owned) {
      views.push_back({name.c_str(), const_cast<std::byte*>(tensor.data()), tensor.sizes().data(),
                       static_cast<int32_t>(tensor.sizes().size()),
                       static_cast<int32_t>(tensor.dtype()), memory});
    }
  }
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace opf;

static_assert(static_cast<int>(ErrorCode::kInvalidInput) == OPFUSE_INVALID_INPUT &&
              static_cast<int>(ErrorCode::kInternal) == OPFUSE_INTERNAL_FAILURE);
static_assert(static_cast<int>(Caller::kCommandLine) == OPFUSE_CALLER_COMMAND_LINE &&
              static_cast<int>(Caller::kPython) == OPFUSE_CALLER_PYTHON);

// Reporting this must not need memory.
opfuse_error out_of_memory{OPFUSE_DEVICE_FAILURE, "out of memory"};

// For runs, which a fork may cut short at no harm to the child.
template <class Body>
opfuse_error* GuardedRun(const Body& body) noexcept {
  try {
    try {
      if (WasForkedInUnsafeScope()) {
        throw Unsupported(
            "this process was forked while another thread was loading or compiling a model, so it "
            "cannot use opfuse; fork at another time, or spawn the process");
      }
      body();
      return nullptr;
    } catch (const Interrupted& error) {
      return new opfuse_error{OPFUSE_INTERRUPTED, error.what()};
    } catch (const Error& error) {
      return new opfuse_error{static_cast<opfuse_code>(error.code()), error.what()};
    } catch (const std::filesystem::filesystem_error& error) {
      return new opfuse_error{OPFUSE_INVALID_INPUT, error.what()};
    } catch (const std::bad_alloc&) {
      return &out_of_memory;
    } catch (const std::exception& error) {
      return new opfuse_error{OPFUSE_INTERNAL_FAILURE, error.what()};
    } catch (...) {
      return new opfuse_error{OPFUSE_INTERNAL_FAILURE, "an exception of an unknown type"};
    }
  } catch (...) {
    return &out_of_memory;
  }
}

template <class Body>
opfuse_error* Guarded(const Body& body) noexcept {
  const ForkUnsafeScope scope;
  return GuardedRun(body);
}

template <class Pointer>
Pointer NonNull(Pointer pointer, std::string_view name) {
  if (pointer == nullptr) throw InvalidInput("the argument '", name, "' is null");
  return pointer;
}
#define OPFUSE_ARGUMENT(name) NonNull(name, #name)

template <class Handle, class Make>
opfuse_error* Produce(Handle** result, const Make& make) {
  return Guarded([&] {
    Handle*& slot = *OPFUSE_ARGUMENT(result);
    slot = make();
  });
}

template <class Make>
opfuse_error* ProduceByRun(opfuse_tensors** outputs, const Make& make) {
  return GuardedRun([&] {
    opfuse_tensors*& slot = *OPFUSE_ARGUMENT(outputs);
    slot = make();
  });
}

template <class Make>
opfuse_error* ProduceReport(opfuse_report** report, const Make& make) {
  return Produce(report, [&] { return new opfuse_report{make()}; });
}

const SourceModel& SourceOf(const opfuse_model* model) {
  return *OPFUSE_ARGUMENT(model)->plan.model;
}

Settings SettingsOf(const opfuse_options* options) {
  return options == nullptr ? Settings() : options->settings;
}

PlanFile Request(const opfuse_model* model, const opfuse_options* options) {
  PlanFile request = WithSettings(OPFUSE_ARGUMENT(model)->plan, SettingsOf(options));
  if (options != nullptr) request.allocator = options->allocator;
  request.model = WithFetched(request.model, OptionsOf(request).fetched);
  return request;
}

// Inputs that are given may have other shapes than a plan file's examples.
Options OptionsFor(const PlanFile& request, size_t given_inputs) {
  Options asked = OptionsOf(request);
  return given_inputs == 0 && asked.samples.empty() ? SizedOptionsOf(request) : asked;
}

PlanFile ReadModelOrPlan(const Path& path) {
  if (!IsPlanFile(FileReader(path).Head())) return {SourceModel::Load(path)};
  try {
    return ReadPlanFile(FileBytes::Read(path));
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

PlanFile ParseModelOrPlan(std::string_view bytes) {
  if (!IsPlanFile(bytes)) return {SourceModel::FromBytes(bytes)};
  const auto copy = std::make_shared<const std::string>(bytes);
  return ReadPlanFile({copy, *copy});
}

template <class Load>
opfuse_error* ProduceModel(opfuse_model** model, const Load& load) {
  return Produce(model, [&] {
    const auto start = std::chrono::steady_clock::now();
    PlanFile plan = load();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return new opfuse_model{std::move(plan), taken.count()};
  });
}

// Into the start of `views`, whose memory it reuses.
std::span<const TensorView> ReadViews(const opfuse_tensor* tensors, size_t count,
                                      std::vector<TensorView>& views) {
  for (size_t i = 0; i < count; ++i) {
    const opfuse_tensor& tensor = OPFUSE_ARGUMENT(tensors)[i];
    const std::string_view name = tensor.name == nullptr ? "" : tensor.name;
    if (tensor.rank < 0 || tensor.rank > kMaxRank || (tensor.rank > 0 && tensor.shape == nullptr)) {
      throw InvalidInput("tensor ", i, " (", Quoted(name), ") has no valid shape");
    }
    if (tensor.memory != OPFUSE_HOST && tensor.memory != OPFUSE_DEVICE) {
      throw InvalidInput("tensor ", i, " (", Quoted(name), ") is in an unknown kind of memory");
    }
    TensorView& view = i < views.size() ? views[i] : views.emplace_back();
    view.name = name;
    view.dtype = static_cast<DType>(tensor.dtype);
    view.sizes.assign(tensor.shape, tensor.shape + tensor.rank);
    view.data = tensor.data;
    view.on_device = tensor.memory == OPFUSE_DEVICE;
  }
  return std::span(views).first(count);
}

std::vector<TensorView> Views(const opfuse_tensor* tensors, size_t count) {
  std::vector<TensorView> views;
  ReadViews(tensors, count, views);
  return views;
}

opfuse_tensors* NewTensors(std::vector<NamedTensor> tensors, opfuse_memory memory = OPFUSE_HOST) {
  auto list = std::make_unique<opfuse_tensors>(std::move(tensors), memory);
  list->Refresh();
  return list.release();
}

opfuse_tensors* DescribePorts(const std::vector<Port>& ports) {
  std::vector<NamedTensor> described;
  for (const Port& port : ports) {
    Ints sizes;
    for (const Dim& dim : port.type.shape) sizes.push_back(dim.is_constant() ? dim.constant() : -1);
    described.push_back({port.name, Tensor(port.type.dtype, sizes, nullptr)});
  }
  opfuse_tensors* list = NewTensors(std::move(described));
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!ports[i].type.has_shape) list->views[i].rank = -1;
  }
  return list;
}

}  // namespace

const char* opfuse_version() { return OPFUSE_VERSION; }

void opfuse_set_caller(opfuse_caller caller) { SetCaller(static_cast<Caller>(caller)); }

void opfuse_set_interrupt_check(int (*should_stop)(void*), void* argument) {
  SetInterruptCheck(should_stop, argument);
}

opfuse_code opfuse_error_code(const opfuse_error* error) {
  return error == nullptr ? OPFUSE_OK : error->code;
}

const char* opfuse_error_message(const opfuse_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

void opfuse_error_free(opfuse_error* error) {
  if (error != &out_of_memory) delete error;
}

const char* opfuse_report_json(const opfuse_report* report) {
  return report == nullptr ? "" : report->json.c_str();
}

void opfuse_report_free(opfuse_report* report) { delete report; }

opfuse_error* opfuse_options_create(opfuse_options** options) {
  return Produce(options, [] { return new opfuse_options; });
}

opfuse_error* opfuse_options_set(opfuse_options* options, const char* name, const char* value) {
  return Guarded([&] {
    Settings& settings = OPFUSE_ARGUMENT(options)->settings;
    // A bad one fails here, not where the options are used.
    Options().Set(OPFUSE_ARGUMENT(name), OPFUSE_ARGUMENT(value));
    settings.emplace_back(name, value);
  });
}

opfuse_error* opfuse_options_set_allocator(opfuse_options* options,
                                           const opfuse_allocator* allocator) {
  return Guarded([&] {
    const opfuse_allocator given = *OPFUSE_ARGUMENT(allocator);
    NonNull(given.allocate, "allocator->allocate");
    NonNull(given.free, "allocator->free");
    OPFUSE_ARGUMENT(options)->allocator = std::make_shared<DeviceAllocator>(
        [given](int64_t bytes, cudaStream_t stream) {
          return given.allocate(given.argument, bytes, stream);
        },
        [given](void* memory) { given.free(given.argument, memory); });
  });
}

void opfuse_options_free(opfuse_options* options) { delete options; }

opfuse_error* opfuse_model_load(const char* path, opfuse_model** model) {
  return ProduceModel(model, [&] { return ReadModelOrPlan(OPFUSE_ARGUMENT(path)); });
}

opfuse_error* opfuse_model_load_bytes(const void* bytes, size_t size, opfuse_model** model) {
  return ProduceModel(model, [&] {
    return ParseModelOrPlan({static_cast<const char*>(OPFUSE_ARGUMENT(bytes)), size});
  });
}

opfuse_error* opfuse_model_define(const opfuse_model* model, const char* text,
                                  opfuse_model** defined) {
  return Produce(defined, [&] {
    PlanFile plan = OPFUSE_ARGUMENT(model)->plan;
    plan.Define(OPFUSE_ARGUMENT(text));
    return new opfuse_model{std::move(plan), model->load_s};
  });
}

opfuse_error* opfuse_model_inputs(const opfuse_model* model, opfuse_tensors** inputs) {
  return Produce(inputs, [&] { return DescribePorts(SourceOf(model).inputs()); });
}

opfuse_error* opfuse_model_outputs(const opfuse_model* model, opfuse_tensors** outputs) {
  return Produce(outputs, [&] { return DescribePorts(SourceOf(model).outputs()); });
}

opfuse_error* opfuse_model_describe(const opfuse_model* model, opfuse_report** report) {
  return ProduceReport(report, [&] { return PortsReport(SourceOf(model)); });
}

void opfuse_model_free(opfuse_model* model) { delete model; }

opfuse_error* opfuse_inspect(const opfuse_model* model, const opfuse_options* options,
                             opfuse_report** report) {
  return ProduceReport(report, [&] {
    return InspectReport(OutlineOf(SourceOf(model)), OptionsFor(Request(model, options), 0));
  });
}

opfuse_error* opfuse_inspect_file(const char* path, const opfuse_options* options,
                                  opfuse_report** report) {
  return ProduceReport(report, [&] {
    if (!IsPlanFile(FileReader(OPFUSE_ARGUMENT(path)).Head()))
      return InspectReport(OutlineOfFile(path), OptionsOf({.settings = SettingsOf(options)}));
    const opfuse_model model{ReadModelOrPlan(path)};
    return InspectReport(OutlineOf(SourceOf(&model)), OptionsFor(Request(&model, options), 0));
  });
}

opfuse_error* opfuse_optimize(const opfuse_model* model, const opfuse_options* options,
                              const char* path, opfuse_report** report) {
  return ProduceReport(report, [&] {
    const Path output = OPFUSE_ARGUMENT(path);
    // A plan file's own options are for compiling.
    const Options asked = OptionsOf({.settings = SettingsOf(options)});
    CheckOutputs({output}, SourceOf(model), asked, SourceOf(model).path());
    return OptimizeReport(Optimize(SourceOf(model), asked, output), output);
  });
}

opfuse_error* opfuse_explain(const opfuse_model* model, const opfuse_options* options,
                             const opfuse_tensor* inputs, size_t input_count,
                             opfuse_report** report) {
  return ProduceReport(report, [&] {
    const PlanFile request = Request(model, options);
    return ExplainReport(*request.model, OptionsFor(request, input_count),
                         Views(inputs, input_count));
  });
}

opfuse_error* opfuse_compare(const opfuse_model* model, const opfuse_options* options,
                             const opfuse_tensor* inputs, size_t input_count,
                             opfuse_report** report) {
  return ProduceReport(report, [&] {
    const PlanFile request = Request(model, options);
    return CompareReport(*request.model, OptionsFor(request, input_count),
                         Views(inputs, input_count));
  });
}

opfuse_error* opfuse_profile(const opfuse_model* model, const opfuse_options* options,
                             const opfuse_tensor* inputs, size_t input_count,
                             opfuse_report** report) {
  return ProduceReport(report, [&] {
    const PlanFile request = Request(model, options);
    return ProfileReport(*request.model, OptionsFor(request, input_count),
                         Views(inputs, input_count), StoreOf(request));
  });
}

opfuse_error* opfuse_bench(const opfuse_model* model, const opfuse_options* options,
                           const opfuse_tensor* inputs, size_t input_count,
                           opfuse_report** report) {
  return ProduceReport(report, [&] {
    const PlanFile request = Request(model, options);
    return BenchReport(request, Views(inputs, input_count), model->load_s);
  });
}

opfuse_error* opfuse_devices(opfuse_report** report) {
  return ProduceReport(report, DevicesReport);
}

opfuse_error* opfuse_check_device(const opfuse_options* options, opfuse_error** warning) {
  return Produce(warning, [&] {
    const std::string why = ChooseDevice(OptionsOf({.settings = SettingsOf(options)})).warning;
    return why.empty() ? nullptr : new opfuse_error{OPFUSE_DEVICE_FAILURE, why};
  });
}

opfuse_error* opfuse_compile(const opfuse_model* model, const opfuse_options* options,
                             const opfuse_tensor* examples, size_t example_count,
                             opfuse_engine** engine) {
  return Produce(engine, [&] {
    return new opfuse_engine(Request(model, options), Views(examples, example_count));
  });
}

opfuse_error* opfuse_write_plan(const opfuse_model* model, const opfuse_options* options,
                                const opfuse_tensor* examples, size_t example_count,
                                const char* path, opfuse_report** report) {
  return ProduceReport(report, [&] {
    return WritePlan(Request(model, options), Views(examples, example_count),
                     OPFUSE_ARGUMENT(path));
  });
}

opfuse_error* opfuse_engine_new_context(const opfuse_engine* engine, opfuse_engine** context) {
  return Produce(context, [&] {
    const opfuse_engine& first = *OPFUSE_ARGUMENT(engine);
    return new opfuse_engine(Engine::ContextOf{first}, first.differences());
  });
}

opfuse_error* opfuse_engine_describe(const opfuse_engine* engine, opfuse_report** report) {
  return ProduceReport(report, [&] { return EngineReport(*OPFUSE_ARGUMENT(engine)); });
}

opfuse_error* opfuse_engine_output_shapes(opfuse_engine* engine, const opfuse_tensor* inputs,
                                          size_t input_count, void* stream,
                                          opfuse_tensors** outputs) {
  return ProduceByRun(outputs, [&] {
    std::vector<Port> ports = OPFUSE_ARGUMENT(engine)->model().outputs();
    const std::vector<Type> types =
        engine->OutputTypes(Views(inputs, input_count), static_cast<cudaStream_t>(stream));
    for (size_t i = 0; i < ports.size(); ++i) ports[i].type = types[i];
    return DescribePorts(ports);
  });
}

opfuse_error* opfuse_engine_run(opfuse_engine* engine, const opfuse_tensor* inputs,
                                size_t input_count, void* stream, opfuse_tensors** outputs) {
  return ProduceByRun(outputs, [&] {
    return NewTensors(OPFUSE_ARGUMENT(engine)->Run(Views(inputs, input_count),
                                                   static_cast<cudaStream_t>(stream)));
  });
}

opfuse_error* opfuse_engine_run_to_device(opfuse_engine* engine, const opfuse_tensor* inputs,
                                          size_t input_count, void* stream,
                                          opfuse_tensors** outputs) {
  return ProduceByRun(outputs, [&] {
    return NewTensors(OPFUSE_ARGUMENT(engine)->RunToDevice(Views(inputs, input_count),
                                                           static_cast<cudaStream_t>(stream)),
                      OPFUSE_DEVICE);
  });
}

opfuse_error* opfuse_engine_run_into(opfuse_engine* engine, const opfuse_tensor* inputs,
                                     size_t input_count, const opfuse_tensor* outputs,
                                     size_t output_count, void* stream) {
  return GuardedRun([&] {
    thread_local std::vector<TensorView> input_views;
    thread_local std::vector<TensorView> output_views;
    OPFUSE_ARGUMENT(engine)->Run(ReadViews(inputs, input_count, input_views),
                                 ReadViews(outputs, output_count, output_views),
                                 static_cast<cudaStream_t>(stream));
  });
}

opfuse_error* opfuse_engine_run_placing(opfuse_engine* engine, const opfuse_tensor* inputs,
                                        size_t input_count, opfuse_place_output place,
                                        void* argument, void* stream) {
  return GuardedRun([&] {
    OPFUSE_ARGUMENT(place);
    const auto ask = [&](size_t position, const Type& type) {
      const std::string& name = engine->model().outputs()[position].name;
      const Ints sizes = type.sizes();
      opfuse_tensor output{name.c_str(),
                           nullptr,
                           sizes.data(),
                           static_cast<int32_t>(sizes.size()),
                           static_cast<int32_t>(type.dtype),
                           OPFUSE_HOST};
      if (place(argument, position, &output) != 0 || (output.data == nullptr && type.bytes() > 0))
        throw InvalidInput("the caller has no place for output ", Quoted(name), ", ", type);
      return TensorView{.name = name,
                        .dtype = type.dtype,
                        .sizes = sizes,
                        .data = output.data,
                        .on_device = output.memory == OPFUSE_DEVICE};
    };
    OPFUSE_ARGUMENT(engine)->RunPlacing(Views(inputs, input_count), ask,
                                        static_cast<cudaStream_t>(stream));
  });
}

opfuse_error* opfuse_engine_wait(opfuse_engine* engine) {
  return GuardedRun([&] { OPFUSE_ARGUMENT(engine)->Wait(); });
}

opfuse_error* opfuse_engine_reset_state(opfuse_engine* engine) {
  return GuardedRun([&] { OPFUSE_ARGUMENT(engine)->ResetState(); });
}

opfuse_error* opfuse_engine_release_memory(opfuse_engine* engine) {
  return Guarded([&] { OPFUSE_ARGUMENT(engine)->ReleaseMemory(); });
}

void opfuse_engine_free(opfuse_engine* engine) {
  if (engine == nullptr || engine->backend().has_lost_gpu() || WasForkedInUnsafeScope()) return;
  delete engine;
}

opfuse_error* opfuse_tensors_create(opfuse_tensors** tensors) {
  return Produce(tensors, [] { return new opfuse_tensors; });
}

size_t opfuse_tensors_count(const opfuse_tensors* tensors) {
  return tensors == nullptr ? 0 : tensors->views.size();
}

const opfuse_tensor* opfuse_tensors_data(const opfuse_tensors* tensors) {
  return tensors == nullptr ? nullptr : tensors->views.data();
}

opfuse_error* opfuse_tensors_read_file(opfuse_tensors* tensors, const char* name,
                                       const char* path) {
  return Guarded([&] {
    const std::string input = OPFUSE_ARGUMENT(name);
    try {
      OPFUSE_ARGUMENT(tensors)->Put({input, ReadTensorByExtension(OPFUSE_ARGUMENT(path), input)});
    } catch (const Error& error) {
      throw error.Within("input ", Quoted(input));
    }
  });
}

opfuse_error* opfuse_tensors_read_input(opfuse_tensors* tensors, const opfuse_model* model,
                                        const char* name, const char* value) {
  return Guarded([&] {
    const Tensor input = ReadInput(SourceOf(model), OPFUSE_ARGUMENT(name), OPFUSE_ARGUMENT(value));
    OPFUSE_ARGUMENT(tensors)->Put({name, input});
  });
}

opfuse_error* opfuse_tensors_read_folder(opfuse_tensors* tensors, const opfuse_model* model,
                                         const char* folder) {
  return Guarded([&] {
    const std::vector<NamedTensor> inputs =
        ReadInputFolder(SourceOf(model), OPFUSE_ARGUMENT(folder));
    MatchPorts(SourceOf(model).inputs(), ViewsOf(inputs), "input");
    for (const NamedTensor& input : inputs) OPFUSE_ARGUMENT(tensors)->Put(input);
  });
}

opfuse_error* opfuse_tensors_fill_random(opfuse_tensors* tensors, const opfuse_model* model,
                                         const opfuse_options* options) {
  return Guarded([&] {
    const std::vector<NamedTensor> given = OPFUSE_ARGUMENT(tensors)->OnHost();
    const PlanFile request = Request(model, options);
    for (const NamedTensor& input :
         CompleteInputs(*request.model, OptionsFor(request, given.size()), ViewsOf(given))) {
      if (std::ranges::count(given, input.name, &NamedTensor::name) == 0) tensors->Put(input);
    }
  });
}

opfuse_error* opfuse_tensors_write_folder(const opfuse_tensors* tensors, const char* folder,
                                          const char* format) {
  return Guarded([&] {
    for (const auto& [name, tensor] : OPFUSE_ARGUMENT(tensors)->OnHost()) {
      if (tensor.data() == nullptr) throw InvalidInput(Quoted(name), " has no data");
    }
    WriteOutputFolder(tensors->owned, OPFUSE_ARGUMENT(folder), OPFUSE_ARGUMENT(format));
  });
}

opfuse_error* opfuse_tensors_write_outputs(const opfuse_tensors* tensors, const opfuse_model* model,
                                           const opfuse_options* options, const char* folder,
                                           const char* format) {
  opfuse_error* refusal = Guarded([&] {
    CheckOutputs(NumberedOutputFiles(opfuse_tensors_count(tensors), OPFUSE_ARGUMENT(folder),
                                     OPFUSE_ARGUMENT(format)),
                 SourceOf(model), OptionsOf(Request(model, options)));
  });
  return refusal != nullptr ? refusal : opfuse_tensors_write_folder(tensors, folder, format);
}

opfuse_error* opfuse_tensors_describe(const opfuse_tensors* tensors, opfuse_report** report) {
  return ProduceReport(report, [&] { return TensorsReport(OPFUSE_ARGUMENT(tensors)->OnHost()); });
}

void opfuse_tensors_free(opfuse_tensors* tensors) { delete tensors; }
