// Einsum, as one batched matrix product for each further operand.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// A letter is its character code. The axes of an ellipsis count up to -1, so they sort first.
using Labels = Ints;
using Sizes = std::map<int64_t, Dim>;

struct Term {
  Expr value;
  Labels labels;
};

bool Has(const Labels& labels, int64_t label) { return std::ranges::count(labels, label) > 0; }

int64_t AxisOf(const Labels& labels, int64_t label) {
  return std::ranges::find(labels, label) - labels.begin();
}

// Those of `labels` that are, or are not, among `others`.
Labels FilterLabels(Labels labels, const Labels& others, bool among) {
  std::erase_if(labels, [&](int64_t label) { return Has(others, label) != among; });
  return labels;
}

Labels Chain(const std::vector<Labels>& groups) {
  Labels all;
  for (const Labels& group : groups) all.insert(all.end(), group.begin(), group.end());
  return all;
}

Labels Parse(std::string_view text, int64_t ellipsis_rank) {
  const size_t ellipsis = text.find("...");
  Labels labels;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i == ellipsis) {
      labels = Chain({labels, Range(-ellipsis_rank, 0)});
      i += 2;
    } else if (absl::ascii_isalpha(text[i])) {
      labels.push_back(text[i]);
    } else {
      throw InvalidInput("its equation has the broken term ", Quoted(text));
    }
  }
  return labels;
}

Term ReadTerm(std::string_view text, Expr value, Sizes& sizes) {
  Term term{value, Parse(text, value.rank() - std::ssize(Parse(text, 0)))};
  if (std::ssize(term.labels) != value.rank()) {
    throw InvalidInput("the term ", Quoted(text), " does not fit ", value->type);
  }
  for (int axis = 0; axis < value.rank(); ++axis) {
    Dim& size = sizes.emplace(term.labels[axis], 1).first->second;
    size = Broadcast({size}, {value.dim(axis)})[0];
  }
  return term;
}

Term Without(Term term, Expr value, int64_t axis) {
  term.value = Squeeze(value, {axis});
  term.labels.erase(term.labels.begin() + axis);
  return term;
}

// Drops the axes that broadcast, and takes the diagonal where a label repeats.
Term Simplify(Term term) {
  for (int64_t axis = term.value.rank() - 1; axis >= 0; --axis) {
    const Expr x = term.value;
    const int64_t first = AxisOf(term.labels, term.labels[axis]);
    if (x.dim(axis) == 1) {
      term = Without(term, x, axis);
    } else if (first != axis) {
      if (x.dim(first) == 1 && x.dim(axis).constant() != 1) {
        throw InvalidInput("a diagonal of ", x->type, " is not square");
      }
      const Expr diagonal = x.builder().Iota({x.dim(axis)});
      term.value = MoveAxis(
          Take(MoveAxis(MoveAxis(x, axis, 0), first + 1, 0), {diagonal, diagonal}), 0, first);
      term.labels.erase(term.labels.begin() + axis);
    }
  }
  return term;
}

Term SumOthers(const Term& term, const Labels& needed) {
  Ints axes;
  for (const int64_t label : FilterLabels(term.labels, needed, false)) {
    axes.push_back(AxisOf(term.labels, label));
  }
  return {Squeeze(Sum(term.value, axes), axes), FilterLabels(term.labels, needed, true)};
}

Shape ShapeOfLabels(const Labels& labels, const Sizes& sizes) {
  Shape shape;
  for (const int64_t label : labels) shape.push_back(sizes.at(label));
  return shape;
}

// One axis for each group of labels.
Expr Arrange(const Term& term, const std::vector<Labels>& groups, const Sizes& sizes) {
  Ints order;
  for (const int64_t label : Chain(groups)) order.push_back(AxisOf(term.labels, label));
  Shape shape;
  for (const Labels& group : groups) shape.push_back(Product(ShapeOfLabels(group, sizes)));
  return Reshape(Transpose(term.value, order), shape);
}

Term Contract(Term a, Term b, const Labels& needed, const Sizes& sizes) {
  a = SumOthers(a, Chain({needed, b.labels}));
  b = SumOthers(b, Chain({needed, a.labels}));
  const Labels shared = FilterLabels(a.labels, b.labels, true);
  const Labels batch = FilterLabels(shared, needed, true);
  const Labels inner = FilterLabels(shared, needed, false);
  const Labels rows = FilterLabels(a.labels, shared, false);
  const Labels columns = FilterLabels(b.labels, shared, false);
  const Expr left = Arrange(a, {batch, rows, inner}, sizes);
  const Expr right = Arrange(b, {batch, inner, columns}, sizes);
  const Labels labels = Chain({batch, rows, columns});
  return {Reshape(inner.empty() ? left * right : MatMul(left, right), ShapeOfLabels(labels, sizes)),
          labels};
}

// Without an arrow the result has the ellipsis, then the letters that occur once, in order.
Labels OutputLabels(const std::vector<std::string_view>& sides, const Sizes& sizes) {
  Labels labels;
  for (const auto& [label, size] : sizes) {
    if (label < 0 || std::ranges::count(sides[0], label) == 1) labels.push_back(label);
  }
  if (sides.size() == 1) return labels;
  labels = Parse(sides[1], std::ranges::count_if(labels, [](int64_t label) { return label < 0; }));
  for (const int64_t label : labels) {
    if (!sizes.contains(label) || std::ranges::count(labels, label) > 1) {
      throw InvalidInput("its result ", Quoted(sides[1]), " has an unknown or repeated letter");
    }
  }
  return labels;
}

Expr Einsum(OnnxOp& op) {
  const std::string equation = absl::StrReplaceAll(op.String("equation", ""), {{" ", ""}});
  const std::vector<std::string_view> sides = absl::StrSplit(equation, absl::MaxSplits("->", 1));
  const std::vector<std::string_view> texts = absl::StrSplit(sides[0], ',');
  if (std::ssize(texts) != op.input_count()) {
    throw InvalidInput("its equation ", Quoted(equation), " does not fit ", op.input_count(),
                       " inputs");
  }
  Sizes sizes;
  std::vector<Term> terms;
  terms.reserve(texts.size());
  for (int i = 0; i < op.input_count(); ++i) {
    terms.push_back(Simplify(ReadTerm(texts[i], op.input(i), sizes)));
  }
  const Labels output = OutputLabels(sides, sizes);
  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    Labels needed = output;
    for (const Term& later : std::span(terms).subspan(i + 1))
      needed = Chain({needed, later.labels});
    result = Contract(result, terms[i], needed, sizes);
  }
  result = SumOthers(result, output);
  return Reshape(Arrange(result, {FilterLabels(output, result.labels, true)}, sizes),
                 ShapeOfLabels(output, sizes));
}

}  // namespace

void AddEinsum(LoweringTable& table) { table.Add("Einsum", Form::kComposite, Einsum); }

}  // namespace opf
