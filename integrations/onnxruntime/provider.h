// What opfuse is to one session: it claims nodes, and compiles each group of them.
#pragma once

#include <list>

#include "fused_node.h"

namespace opfuse::provider {

inline int minor_version = 0;  // Of ONNX Runtime 1.

class Provider : public OrtEp {
 public:
  // A bad option, or a GPU that is asked for and absent, fails here, when the session is made.
  Provider(SessionSettings settings, const OrtLogger* logger);

 private:
  void Warn(const std::string& message) const;
  void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const;
  FusedNode* Fuse(Ort::ConstGraph graph, Ort::ConstNode node, OrtNode** saved, size_t index);
  FusedNode* LoadPlan(Ort::ConstNode source, Ort::ConstGraph graph, Ort::ConstNode node);

  SessionSettings settings_;
  Ort::Logger logger_;
  // ONNX Runtime's CPU is far faster than opfuse's, which a user must therefore ask for.
  bool claims_nodes_ = true;
  std::list<FusedNode> fused_;
};

}  // namespace opfuse::provider
