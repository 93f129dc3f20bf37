#include "runtime/cuda/capture.h"

#include <atomic>
#include <list>
#include <mutex>

#include "runtime/cuda/cuda.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr std::string_view kCapturing = "adding a run to the caller's CUDA graph";

struct CaptureInfo {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* ends = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t end_count = 0;
};

CaptureInfo InfoOf(cudaStream_t stream) {
  CaptureInfo info;
  Check(cudaStreamGetCaptureInfo(stream, &info.status, &info.id, &info.graph, &info.ends,
                                 &info.edges, &info.end_count),
        "asking whether the stream is captured");
  if (info.status == cudaStreamCaptureStatusInvalidated)
    throw InvalidInput("the stream's graph capture has failed earlier");
  return info;
}

struct KeptByGraph {
  std::shared_ptr<const void> used;
  std::atomic<bool> is_dead = false;
};

struct KeptByGraphs {
  std::mutex mutex;
  std::list<KeptByGraph> all;
};

// Never destroyed, since a caller's graph may go after it.
KeptByGraphs& Kept() {
  static auto* const kKept = new KeptByGraphs;
  return *kKept;
}

}  // namespace

std::optional<uint64_t> CaptureOf(cudaStream_t stream) {
  const CaptureInfo info = InfoOf(stream);
  if (info.status == cudaStreamCaptureStatusNone) return std::nullopt;
  return info.id;
}

void RefuseCapture(cudaStream_t stream, std::string_view why) {
  if (IsCaptured(stream)) throw Unsupported("a CUDA graph cannot capture this run: ", why);
}

void AddToCapture(cudaGraph_t graph, cudaStream_t stream) {
  const CaptureInfo info = InfoOf(stream);
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddChildGraphNode(&node, info.graph, info.ends, info.end_count, graph),
        kCapturing);
  Check(cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                            cudaStreamSetCaptureDependencies),
        kCapturing);
}

void KeepWithCapture(std::shared_ptr<const void> used, cudaStream_t stream) {
  cudaGraph_t graph = InfoOf(stream).graph;
  const std::scoped_lock lock(Kept().mutex);
  KeptByGraph& kept = Kept().all.emplace_back(std::move(used));
  const auto mark_dead = [](void* entry) { static_cast<KeptByGraph*>(entry)->is_dead = true; };
  cudaUserObject_t object = nullptr;
  Check(cudaUserObjectCreate(&object, &kept, mark_dead, 1, cudaUserObjectNoDestructorSync),
        kCapturing);
  Check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), kCapturing);
}

void FreeWhatDeadGraphsKept() {
  std::vector<std::shared_ptr<const void>> unused;  // Freeing waits for the GPU, so it goes last.
  const std::scoped_lock lock(Kept().mutex);
  Kept().all.remove_if([&](KeptByGraph& kept) {
    if (!kept.is_dead) return false;
    unused.push_back(std::move(kept.used));
    return true;
  });
}

}  // namespace opf
