#include "runtime/cuda/graph_pool.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "runtime/cuda/capture.h"

namespace opf {
namespace {

constexpr std::string_view kReadingGraph = "reading a CUDA graph";

// An executable takes memory of its own too.
int64_t NodesCharged(GraphShape shape) { return shape.nodes + 16; }

int64_t NodesCharged(std::span<const ExecutableUse> pool) {
  int64_t nodes = 0;
  for (const ExecutableUse& use : pool) nodes += NodesCharged(use.shape);
  return nodes;
}

size_t HashOfNode(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  Check(cudaGraphNodeGetType(node, &type), kReadingGraph);
  cudaLaunchAttributeValue value{};
  // A GPU without clusters need not know the attribute.
  if (type == cudaGraphNodeTypeKernel &&
      cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributeClusterDimension, &value) !=
          cudaSuccess) {
    cudaGetLastError();
  }
  return absl::HashOf(type, value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
}

GraphShape ShapeOfGraph(cudaGraph_t graph) {
  size_t count = 0;
  Check(cudaGraphGetNodes(graph, nullptr, &count), kReadingGraph);
  GraphNodes nodes(count);
  if (count > 0) Check(cudaGraphGetNodes(graph, nodes.data(), &count), kReadingGraph);
  GraphShape shape{.nodes = std::ssize(nodes)};
  absl::flat_hash_map<cudaGraphNode_t, size_t> positions;
  for (cudaGraphNode_t node : nodes) {
    positions.emplace(node, positions.size());
    shape.topology = absl::HashOf(shape.topology, HashOfNode(node));
  }
  Check(cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &count), kReadingGraph);
  if (count == 0) return shape;
  GraphNodes from(count);
  GraphNodes to(count);
  std::vector<cudaGraphEdgeData> edges(count);
  Check(cudaGraphGetEdges(graph, from.data(), to.data(), edges.data(), &count), kReadingGraph);
  for (size_t i = 0; i < count; ++i) {
    shape.topology = absl::HashOf(shape.topology, positions.at(from[i]), positions.at(to[i]),
                                  edges[i].type, edges[i].from_port);
  }
  return shape;
}

}  // namespace

std::optional<size_t> ChooseExecutable(std::span<const ExecutableUse> pool, GraphShape shape,
                                       bool has_run_before) {
  const bool has_room = NodesCharged(pool) + NodesCharged(shape) <= kMostExecutableNodes;
  if (pool.size() < kLeastExecutables || (has_run_before && has_room)) return std::nullopt;
  std::optional<size_t> oldest;
  for (size_t i = 0; i < pool.size(); ++i) {
    if (pool[i].shape.topology != shape.topology) continue;
    if (!oldest || pool[i].last_launch < pool[*oldest].last_launch) oldest = i;
  }
  return oldest;
}

std::optional<size_t> ChooseExecutableToDrop(std::span<const ExecutableUse> pool) {
  if (pool.size() <= kLeastExecutables || NodesCharged(pool) <= kMostExecutableNodes)
    return std::nullopt;
  absl::flat_hash_map<size_t, int> alike;
  for (const ExecutableUse& use : pool) ++alike[use.shape.topology];
  const auto worth = [&](const ExecutableUse& use) {
    return std::pair(alike.at(use.shape.topology) == 1, use.last_launch);
  };
  return std::ranges::min_element(pool, {}, worth) - pool.begin();
}

void GraphPool::DropExecutables() {
  for (const auto& slot : std::exchange(slots_, {})) *slot = {};
}

std::vector<ExecutableUse> GraphPool::Uses() const {
  std::vector<ExecutableUse> uses;
  uses.reserve(slots_.size());
  for (const auto& slot : slots_) uses.push_back(slot->use);
  return uses;
}

std::shared_ptr<GraphPool::Slot> GraphPool::Add(const Recording& recording, GraphShape shape,
                                                int64_t serial) {
  auto added =
      std::make_shared<Slot>(Slot{{shape, ++clock_}, Instantiate(recording), serial, serial});
  slots_.push_back(added);
  // CUDA lets a launch in flight finish.
  while (const std::optional<size_t> dropped = ChooseExecutableToDrop(Uses())) {
    *slots_[*dropped] = {};
    slots_.erase(slots_.begin() + static_cast<ptrdiff_t>(*dropped));
  }
  return added;
}

void PooledGraph::Replace(Recording recording) {
  const GraphShape shape = ShapeOfGraph(recording.get());
  const bool keeps_slot = HoldsSlot() && shape.topology == shape_.topology;
  recording_ = std::move(recording);
  shape_ = shape;
  serial_ = ++pool_->clock_;
  has_changed_ = true;
  if (keeps_slot) slot_->holder = serial_;
}

void PooledGraph::SetKernel(cudaGraphNode_t node, const cudaKernelNodeParams& parameters) {
  Check(cudaGraphKernelNodeSetParams(node, &parameters), "updating a CUDA graph");
  // An executable knows its nodes only as those of the graph that it was made from.
  has_changed_ |= !HoldsSlot() || slot_->original != serial_;
  if (has_changed_) return;
  Check(cudaGraphExecKernelNodeSetParams(slot_->executable.get(), node, &parameters),
        "updating a CUDA graph");
}

void PooledGraph::UpdateExecutable() {
  std::shared_ptr<GraphPool::Slot> slot = slot_;
  if (!HoldsSlot()) {
    const std::optional<size_t> chosen =
        ChooseExecutable(pool_->Uses(), shape_, slot_ != nullptr || pool_->is_warming_up_);
    slot = chosen ? pool_->slots_[*chosen] : nullptr;
  }
  if (slot && TryToUpdate(slot->executable, recording_)) {
    slot->holder = serial_;
    slot->original = 0;
  } else {
    // CUDA refuses some changes to the nodes of a library.
    if (slot) {
      *slot = {};
      std::erase(pool_->slots_, slot);
    }
    slot = pool_->Add(recording_, shape_, serial_);
  }
  slot_ = std::move(slot);
  has_changed_ = false;
}

void PooledGraph::Launch(cudaStream_t stream) {
  if (IsCaptured(stream)) return AddToCapture(recording_.get(), stream);
  if (has_changed_ || !HoldsSlot()) UpdateExecutable();
  slot_->use.last_launch = ++pool_->clock_;
  LaunchGraph(slot_->executable, stream);
}

}  // namespace opf
