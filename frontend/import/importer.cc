#include "frontend/import/importer.h"

#include <algorithm>

#include "frontend/export/excerpt.h"
#include "frontend/import/kept_nodes.h"
#include "frontend/import/node_importer.h"
#include "frontend/import/runnable.h"
#include "frontend/model/functions.h"
#include "frontend/model/sparse.h"
#include "ir/graph/subgraph.h"
#include "support/interrupt.h"

namespace opf {
namespace {

// The iterations of one loop and of all loops inside it. A file should not grow much, so a longer
// loop stays a loop in it; a plan has no loops.
constexpr int64_t kMaxIterationsInFile = 64;
constexpr int64_t kMaxIterationsInPlan = 10000;

class Importer {
 public:
  Importer(const SourceModel& model, const Bindings& bindings, FloatTypes floats,
           const Oracle& oracle, bool for_file)
      : model_(model),
        oracle_(oracle),
        for_file_(for_file),
        builder_(graph_),
        scope_([this](const std::string& name) { return Initializer(name); }),
        nodes_(WithInputs(bindings), Settings(bindings, floats)) {}

  Imported Run() && {
    for (const auto& origin : model_.nodes()) {
      ThrowIfInterrupted();
      try {
        ImportNode(origin);
      } catch (const Error& error) {
        // The stage that failed ends here, and the nodes after it may need more.
        if (stage_is_opaque_ && error.code() == ErrorCode::kUnsupported)
          ExpectKnownOperators(model_.nodes());
        throw error.Within(Describe({origin}));
      }
    }
    for (const Port& output : model_.outputs()) {
      graph_.AddOutput(nodes_.Read(output.name, scope_).value);
    }
    for (Value* count : nodes_.symbolic_counts()) graph_.AddOutput(count);
    graph_.EraseDeadNodes();
    return {std::move(graph_), nodes_.depends_on_data(), nodes_.nonzero_sizes()};
  }

 private:
  Builder& WithInputs(const Bindings& bindings) {
    const std::vector<Type> types = BindInputTypes(model_, bindings);
    for (size_t i = 0; i < types.size(); ++i) {
      const std::string& name = model_.inputs()[i].name;
      Value* value = graph_.AddInput(types[i], name);
      if (bindings.values.contains(name)) value = builder_.Constant(bindings.values.at(name));
      scope_.Define(name, value);
    }
    return builder_;
  }

  ImportSettings Settings(const Bindings& bindings, FloatTypes floats) {
    if (!oracle_) {
      return {.opset = model_.opset(),
              .floats = floats,
              .max_iterations = kMaxIterationsInFile,
              .for_file = for_file_,
              .guesses_full_caches = bindings.guesses_full_caches};
    }
    return {model_.opset(), floats, kMaxIterationsInPlan,
            [this](const Question& question) { return Ask(question); }};
  }

  Reply Ask(Question question) {
    if (last_readers_.empty()) FindLastReaders();
    question.is_read_later = [this, is_carried = question.is_read_later](const Value* value) {
      const auto last = last_readers_.find(value->name);
      return is_carried(value) || (last != last_readers_.end() && last->second >= position_);
    };
    awaits_reply_ = true;
    try {
      Reply reply = oracle_(question);
      awaits_reply_ = false;
      return reply;
    } catch (const Error&) {
      stage_is_opaque_ = NeedsUnknownOperator(question);
      throw;
    }
  }

  static bool NeedsUnknownOperator(const Question& question) {
    const auto is_input = [](const Value* value) { return value->producer->op == Op::kInput; };
    return std::ranges::any_of(NodesBehind({question.value}, is_input), [](const Node* node) {
      const Origin* spelling = node->spelling();
      return node->op == Op::kOpaque && spelling != nullptr && !IsKnownOperator(*spelling->proto);
    });
  }

  void FindLastReaders() {
    for (const auto& origin : model_.nodes()) {
      for (const std::string& name : NamesReadBy(*origin)) last_readers_[name] = origin->position;
    }
    for (const Port& output : model_.outputs()) last_readers_[output.name] = INT32_MAX;
    last_readers_.erase("");
  }

  Value* Initializer(const std::string& name) {
    Value* value = nullptr;
    const auto keep = [&](const Type& type, std::string_view why) {
      attr::Opaque attributes{absl::StrCat("the initializer ", Quoted(name), why)};
      return builder_.EmitNode(Op::kOpaque, {}, std::move(attributes), {type}).result();
    };
    if (const auto found = model_.initializers().find(name); found != model_.initializers().end()) {
      value = builder_.Constant(found->second);
    } else if (const auto* sparse = FindSparseInitializer(model_.proto().graph(), name)) {
      value = for_file_ ? keep(model_.InferredType(name), " is sparse")
                        : builder_.Constant(ReadSparseTensor(*sparse));
    } else {
      value = keep(Type::Unranked(DType::kUnknown), " holds strings, which is not supported");
    }
    value->name = name;
    return value;
  }

  void ImportNode(const OriginPtr& origin) {
    position_ = origin->position;
    nodes_.Begin(origin);
    Items results;
    try {
      results = nodes_.ImportNode(origin, scope_);
      KeepForContainers(origin, results);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnsupported || awaits_reply_) throw;
      const bool is_call = FindCallee(model_.proto(), *origin->proto) != nullptr;
      const std::vector<Value*> kept =
          Keep(origin, InferredTypes(*origin->proto),
               is_call ? "its local function cannot be written in the opsets of the model"
                       : error.what());
      results.assign(kept.begin(), kept.end());
    }
    auto result = results.begin();
    for (const std::string& name : origin->proto->output()) {
      if (name.empty()) continue;
      if (result->value->name.empty()) result->value->name = name;
      scope_.Define(name, std::move(*result++));
    }
  }

  // A sequence or an optional has no value in the IR, so the node that gives it is kept as well.
  // That node is dead, unless the model gives the container out or another kept node reads it.
  void KeepForContainers(const OriginPtr& origin, Items& results) {
    if (std::ranges::none_of(results, &Item::is_container)) return;
    const std::vector<Value*> kept =
        Keep(origin, std::vector(results.size(), Type::Unranked(DType::kUnknown)),
             "a sequence or an optional is supported only between standard operators, not as "
             "an output");
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].is_container()) results[i].value = kept[i];
    }
  }

  std::vector<Value*> Keep(const OriginPtr& origin, const std::vector<Type>& types,
                           const std::string& why) {
    std::vector<Value*> operands;
    for (const std::string& name : NamesReadBy(*origin))
      operands.push_back(nodes_.Read(name, scope_).value);
    const std::string key = for_file_ ? KeyOfKeptNode(*origin, operands) : "";
    if (const auto same = kept_.find(key); same != kept_.end()) return same->second;
    std::vector<Value*> results =
        builder_.EmitNode(Op::kOpaque, std::move(operands), attr::Opaque{why, origin}, types)
            .result_values();
    if (!key.empty()) kept_[key] = results;
    return results;
  }

  std::vector<Type> InferredTypes(const pb::NodeProto& proto) const {
    std::vector<Type> types;
    for (const std::string& name : proto.output()) {
      if (!name.empty()) types.push_back(model_.InferredType(name));
    }
    return types;
  }

  const SourceModel& model_;
  const Oracle& oracle_;
  bool for_file_;
  Graph graph_;
  Builder builder_;
  Scope scope_;
  NodeImporter nodes_;
  int position_ = 0;
  bool awaits_reply_ = false;  // An oracle's failure ends the import, whatever its kind.
  bool stage_is_opaque_ = false;
  absl::flat_hash_map<std::string, int> last_readers_;
  absl::flat_hash_map<std::string, std::vector<Value*>> kept_;  // Results, by their node's key.
};

}  // namespace

Imported Import(const SourceModel& model, const Bindings& bindings, FloatTypes floats,
                const Oracle& oracle) {
  return Importer(model, bindings, floats, oracle, /*for_file=*/false).Run();
}

Imported ImportForFile(const SourceModel& model, const Bindings& bindings) {
  return Importer(model, bindings, FloatTypes::kAsWritten, {}, /*for_file=*/true).Run();
}

}  // namespace opf
