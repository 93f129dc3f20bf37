// From a source model to a graph. Importing with the inputs' shapes is how sizes are bound.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "frontend/model/source_model.h"
#include "ir/sizes/nonzero_sizes.h"

namespace opf {

struct Bindings {
  std::map<std::string, int64_t> dims;   // Sizes of symbolic dimensions.
  std::map<std::string, Ints> shapes;    // Shapes of inputs.
  std::map<std::string, Tensor> values;  // Inputs that are taken as constants.
  std::map<std::string, Dim> formulas;   // Dimensions that stay free, in terms of others.
  // That a lone sample fills its KV cache, which can then grow in place. If not, the run fails as
  // for a bad index, and the caller must repeat it without the guess.
  bool guesses_full_caches = false;
};

struct Imported {
  // It has every input and output of the model, in order. Behind those outputs come the counts
  // that the oracle gave as symbols.
  Graph graph;
  // Whether the elements of an input decide a shape, a branch or the length of a loop.
  bool depends_on_data = false;
  NonZeroSizes nonzero_sizes;
};

// What an import must know of the graph so far, before it can go on.
struct Question {
  enum class Kind {
    kElements,
    kSizes,  // Integers that may stay symbolic.
    kCount,  // How many elements a search finds. Any data gives one that the model can take.
  };

  const Graph& graph;
  Value* value = nullptr;
  Kind kind = Kind::kElements;
  Dim bound;  // Of a count.
  bool is_in_loop = false;
  // Whether nodes that are still to come read a value. A hint: it may be wrong either way.
  std::function<bool(const Value*)> is_read_later;
};

// The elements of the question's value. Sizes and counts may be given as symbols.
using Reply = std::variant<Tensor, Shape>;

// Equal bindings and equal replies always lead to the same next question.
using Oracle = std::function<Reply(const Question&)>;

enum class FloatTypes {
  kAsWritten,
  kAllF64,  // For a reference. Inputs keep their types, and a Cast still rounds.
};

// With an oracle, the graph holds only for inputs that lead to the same replies. Without one, a
// node that would need it stays opaque.
Imported Import(const SourceModel& model, const Bindings& bindings = {},
                FloatTypes floats = FloatTypes::kAsWritten, const Oracle& oracle = {});

// For `optimize`: sparse tensors stay opaque, so that they stay sparse.
Imported ImportForFile(const SourceModel& model, const Bindings& bindings);

// The inputs' types under `bindings`. A name that the model lacks, and a size that contradicts the
// model or another size, are errors. A size such as `past + sequence` is computed from its parts.
std::vector<Type> BindInputTypes(const SourceModel& model, const Bindings& bindings);

// Whether the size `name` is a formula of sizes that the inputs have too.
bool FollowsFromOtherSizes(const SourceModel& model, const std::string& name);

}  // namespace opf
