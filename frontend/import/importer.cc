#include "frontend/import/importer.h"

#include <algorithm>

#include "frontend/export/excerpt.h"
#include "frontend/import/node_importer.h"

namespace opf {
namespace {

// The iterations of one loop and of all loops inside it. A file should not grow much, so a longer
// loop stays a loop in it; a plan has no loops.
constexpr int64_t kMaxIterationsInFile = 64;
constexpr int64_t kMaxIterationsInPlan = 10000;

class Importer {
 public:
  Importer(const SourceModel& model, const Bindings& bindings, FloatTypes floats,
           const Oracle& oracle)
      : model_(model),
        oracle_(oracle),
        builder_(graph_),
        scope_([this](const std::string& name) { return Initializer(name); }),
        nodes_(WithInputs(bindings), Settings(floats)) {}

  Imported Run() && {
    for (const auto& origin : model_.nodes()) {
      try {
        ImportNode(origin);
      } catch (const Error& error) {
        throw error.Within(Describe({origin}));
      }
    }
    for (const Port& output : model_.outputs()) {
      graph_.AddOutput(nodes_.Read(output.name, scope_).value);
    }
    graph_.EraseDeadNodes();
    return {std::move(graph_), nodes_.depends_on_data()};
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

  ImportSettings Settings(FloatTypes floats) {
    if (!oracle_) return {model_.opset(), floats, kMaxIterationsInFile};
    return {model_.opset(), floats, kMaxIterationsInPlan,
            [this](const Question& question) { return Ask(question); }};
  }

  std::vector<Tensor> Ask(Question question) {
    if (last_readers_.empty()) FindLastReaders();
    question.is_read_later = [this, is_carried = question.is_read_later](const Value* value) {
      const auto last = last_readers_.find(value->name);
      return is_carried(value) || (last != last_readers_.end() && last->second >= position_);
    };
    awaits_reply_ = true;
    std::vector<Tensor> reply = oracle_(question);
    awaits_reply_ = false;
    return reply;
  }

  void FindLastReaders() {
    for (const auto& origin : model_.nodes()) {
      for (const std::string& name : NamesReadBy(*origin)) last_readers_[name] = origin->position;
    }
    for (const Port& output : model_.outputs()) last_readers_[output.name] = INT32_MAX;
    last_readers_.erase("");
  }

  Value* Initializer(const std::string& name) {
    if (const auto found = model_.initializers().find(name); found != model_.initializers().end()) {
      Value* constant = builder_.Constant(found->second);
      constant->name = name;
      return constant;
    }
    const std::string why = absl::StrCat("the initializer ", Quoted(name),
                                         " is sparse or holds strings, which is not supported");
    Value* kept =
        builder_.EmitNode(Op::kOpaque, {}, {.text = why}, {Type::Unranked(DType::kUnknown)})
            .result();
    kept->name = name;
    return kept;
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
      const std::vector<Value*> kept = Keep(origin, StatedTypes(*origin->proto), error.what());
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
    return builder_
        .EmitNode(Op::kOpaque, std::move(operands), {.text = why, .spelling = origin}, types)
        .result_values();
  }

  std::vector<Type> StatedTypes(const pb::NodeProto& proto) const {
    std::vector<Type> types;
    for (const std::string& name : proto.output()) {
      if (name.empty()) continue;
      Type& type = types.emplace_back(model_.StatedType(name));
      // Exporters reuse names such as "batch" loosely, so a stated name proves nothing.
      for (int axis = 0; axis < type.rank(); ++axis) {
        Dim& dim = type.shape[axis];
        if (!dim.is_constant()) dim = Dim::Symbol(absl::StrCat(name, "[", axis, "]"));
      }
    }
    return types;
  }

  const SourceModel& model_;
  const Oracle& oracle_;
  Graph graph_;
  Builder builder_;
  Scope scope_;
  NodeImporter nodes_;
  int position_ = 0;
  bool awaits_reply_ = false;  // An oracle's failure ends the import, whatever its kind.
  absl::flat_hash_map<std::string, int> last_readers_;
};

}  // namespace

Imported Import(const SourceModel& model, const Bindings& bindings, FloatTypes floats,
                const Oracle& oracle) {
  return Importer(model, bindings, floats, oracle).Run();
}

}  // namespace opf
