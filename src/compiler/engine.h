// A compiled model that serves any input shapes. Threads may share one; their runs take turns.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "compiler/program.h"

namespace opf {

class Engine {
 public:
  // Compiles and tunes for the shapes of `examples` and of the options, if those fix every size.
  // Other shapes are compiled when they are first run, and never tuned.
  Engine(std::shared_ptr<const SourceModel> model, Options options,
         const std::vector<TensorView>& examples);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const SourceModel& model() const { return *model_; }
  const Backend& backend() const { return backend_; }

  std::vector<Type> OutputTypes(const std::vector<TensorView>& inputs, cudaStream_t stream);
  void Run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           cudaStream_t stream);
  std::vector<NamedTensor> Run(const std::vector<TensorView>& inputs, cudaStream_t stream);

  // The plans that are kept, the least recently used going first. They share weights and kernels.
  static constexpr size_t kMaxPrograms = 16;

 private:
  void CompileAhead(const std::vector<TensorView>& examples);
  // Calls `use` with the program for these inputs, after all earlier runs on any stream.
  void WithProgram(const std::vector<TensorView>& inputs, cudaStream_t stream,
                   const std::function<void(Program&, const std::vector<TensorView>&)>& use);
  Program& ProgramFor(const std::vector<TensorView>& inputs, cudaStream_t stream);
  std::string KeyOf(const std::vector<TensorView>& inputs, cudaStream_t stream) const;
  Tensor ReadInput(const TensorView& input, cudaStream_t stream) const;

  std::shared_ptr<const SourceModel> model_;
  Options options_;
  Backend backend_;
  std::mutex mutex_;
  Event last_run_;
  std::set<std::string> shape_inputs_;
  std::list<std::pair<std::string, std::unique_ptr<Program>>> programs_;  // Most recent first.
};

}  // namespace opf
