// One instance of a model: it joins requests into batches, and runs them in a context of its own.
#pragma once

#include <span>
#include <vector>

#include "common/context.h"
#include "request.h"
#include "responder.h"
#include "served_model.h"

namespace opfuse::triton {

class Instance {
 public:
  Instance(api::Instance* handle, ServedModel& model);

  // Each one is answered and released, perhaps after this returns.
  void Execute(std::span<api::Request* const> handles);

 private:
  using Batch = std::span<const Request>;
  struct Times {
    uint64_t start, run_start, run_end;
  };

  void Serve(Batch batch);
  std::vector<Tensor> JoinInputs(Batch batch);
  void Answer(Batch batch, const std::vector<Tensor>& outputs, const Times& times);
  void Fail(api::Request* request, const std::exception& error);

  api::Instance* handle_;
  const ServedModel& model_;
  plugin::Context context_;
  std::vector<std::vector<std::byte>> joined_;  // For each input. They keep their memory.
  Responder responder_;
};

}  // namespace opfuse::triton
