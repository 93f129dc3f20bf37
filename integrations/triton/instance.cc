#include "instance.h"

#include <algorithm>
#include <chrono>
#include <memory>

#include "errors.h"

namespace opfuse::triton {
namespace {

uint64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string DeviceOf(api::Instance* handle) {
  api::InstanceKind kind = api::InstanceKind::kCpu;
  Check(TRITONBACKEND_ModelInstanceKind(handle, &kind));
  if (kind == api::InstanceKind::kCpu) {
    Warn("this instance runs on opfuse's slow reference CPU; KIND_GPU would require a GPU");
    return "cpu";
  }
  if (kind != api::InstanceKind::kGpu)
    throw Error(OPFUSE_UNSUPPORTED, "an instance of opfuse is KIND_GPU or KIND_CPU");
  int32_t ordinal = 0;
  Check(TRITONBACKEND_ModelInstanceDeviceId(handle, &ordinal));
  return "cuda:" + std::to_string(ordinal);
}

int64_t CountRows(std::span<const Request> batch) {
  int64_t rows = 0;
  for (const Request& request : batch) rows += request.rows();
  return rows;
}

Tensor RowsOf(const Tensor& whole, int64_t total, int64_t first, int64_t count) {
  std::vector<int64_t> shape = whole.shape();
  if (shape.empty() || shape[0] != total) {
    throw Error(OPFUSE_INVALID_INPUT, "output '" + whole.name() +
                                          "' has no row for each row of the inputs, so the model "
                                          "needs a max_batch_size of 0");
  }
  const size_t row_bytes = ByteSize(ElementTypeOf(whole), std::span(shape).subspan(1));
  shape[0] = count;
  return {whole.name(), whole.dtype(),
          static_cast<const std::byte*>(whole.data()) + first * row_bytes, shape, OPFUSE_HOST};
}

// Triton has no scalars.
Tensor WithAnAxis(const Tensor& tensor) {
  if (!tensor.shape().empty()) return tensor;
  return {tensor.name(), tensor.dtype(), tensor.data(), {1}, OPFUSE_HOST};
}

}  // namespace

Instance::Instance(api::Instance* handle, ServedModel& model)
    : handle_(handle), model_(model), context_(model.NewContext(DeviceOf(handle))) {}

void Instance::Execute(std::span<api::Request* const> handles) {
  std::vector<Request> requests;
  for (api::Request* handle : handles) {
    try {
      requests.push_back(Request::Read(handle));
    } catch (const std::exception& error) {
      Fail(handle, error);
    }
  }
  // The server batches only like requests, unless the config allows ragged batches.
  for (auto first = requests.begin(); first != requests.end();) {
    const auto end = std::stable_partition(first + 1, requests.end(), [&](const Request& other) {
      return model_.batches() && first->JoinsWith(other);
    });
    Serve({first, end});
    first = end;
  }
}

// A batch that fails is halved, until its bad requests fail alone.
void Instance::Serve(Batch batch) try {
  Times times{.start = NowNs()};
  const std::vector<Tensor> inputs = JoinInputs(batch);
  times.run_start = NowNs();
  const auto outputs = std::make_shared<const Tensors>(context_.Run(inputs));
  times.run_end = NowNs();
  responder_.Add([this, own = std::vector(batch.begin(), batch.end()), outputs,
                  views = outputs->views(), times] { Answer(own, views, times); });
} catch (const std::exception& error) {
  if (batch.size() == 1) return Fail(batch[0].handle, error);
  Serve(batch.first(batch.size() / 2));
  Serve(batch.subspan(batch.size() / 2));
}

std::vector<Tensor> Instance::JoinInputs(Batch batch) {
  const std::vector<RequestInput>& firsts = batch[0].inputs;
  joined_.resize(std::max(joined_.size(), firsts.size()));
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < firsts.size(); ++i) {
    joined_[i].clear();
    for (const Request& request : batch) request.inputs[i].AppendTo(joined_[i]);
    std::vector<int64_t> shape = firsts[i].shape;
    if (model_.batches()) shape.at(0) = CountRows(batch);
    if (model_.IsScalarInput(firsts[i].name) && shape == std::vector<int64_t>{1}) shape.clear();
    inputs.emplace_back(firsts[i].name, firsts[i].type->ours, joined_[i].data(), shape,
                        OPFUSE_HOST);
  }
  return inputs;
}

void Instance::Answer(Batch batch, const std::vector<Tensor>& outputs, const Times& times) {
  const int64_t total = model_.batches() ? CountRows(batch) : 1;
  int64_t first = 0;
  for (const Request& request : batch) {
    const int64_t rows = model_.batches() ? request.rows() : 1;
    try {
      std::vector<Tensor> own;
      for (const Tensor& output : outputs) {
        if (!request.wanted_outputs.contains(output.name())) continue;
        own.push_back(model_.batches() ? RowsOf(output, total, first, rows) : WithAnAxis(output));
      }
      request.Respond(own);
      LogIfFailed(TRITONBACKEND_ModelInstanceReportStatistics(
          handle_, request.handle, true, times.start, times.run_start, times.run_end, NowNs()));
      LogIfFailed(TRITONBACKEND_RequestRelease(request.handle, api::kReleaseAll));
    } catch (const std::exception& error) {
      Fail(request.handle, error);
    }
    first += rows;
  }
  LogIfFailed(TRITONBACKEND_ModelInstanceReportBatchStatistics(
      handle_, total, times.start, times.run_start, times.run_end, NowNs()));
}

void Instance::Fail(api::Request* request, const std::exception& error) {
  RespondWithError(request, error);
  const uint64_t now = NowNs();
  LogIfFailed(
      TRITONBACKEND_ModelInstanceReportStatistics(handle_, request, false, now, now, now, now));
  LogIfFailed(TRITONBACKEND_RequestRelease(request, api::kReleaseAll));
}

}  // namespace opfuse::triton
