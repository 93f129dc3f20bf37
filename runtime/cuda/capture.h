// Work on a stream that the caller is capturing into a CUDA graph of its own.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace opf {

// Equal for all streams of one capture. None if the stream is not captured.
std::optional<uint64_t> CaptureOf(cudaStream_t stream);
inline bool IsCaptured(cudaStream_t stream) { return CaptureOf(stream).has_value(); }

// Call it before anything that would wait for `stream`, which would ruin the caller's capture.
void RefuseCapture(cudaStream_t stream, std::string_view why);

// Adds a copy of `graph` to the capture, in the order of `stream`.
void AddToCapture(cudaGraph_t graph, cudaStream_t stream);

// Keeps `used` for as long as the caller's graph, or anything made from it, can run.
void KeepWithCapture(std::shared_ptr<const void> used, cudaStream_t stream);
// CUDA reports the end of a graph on a thread that may not call CUDA, so this does the freeing.
void FreeWhatDeadGraphsKept();

}  // namespace opf
