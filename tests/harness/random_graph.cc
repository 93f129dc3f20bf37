#include "harness/random_graph.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "ir/graph/text.h"

namespace opf {
namespace {

using absl::StrCat;
using absl::Substitute;

class GraphMaker {
 public:
  explicit GraphMaker(int seed) : random_(seed), dtype_(seed % 2 == 0 ? "i32" : "f32") {}

  std::string Make() {
    Ints sizes(Pick<size_t>({1, 2, 2, 3, 3}));
    for (int64_t& size : sizes) size = Pick<int64_t>({1, 2, 3, 4, 6, 8, 12, 17, 20});
    sizes.back() *= Pick<int64_t>({1, 2, 4});
    values_.push_back(Input(sizes));
    for (int64_t steps = Between(3, 9); steps > 0; --steps) {
      const Named next = Step(Between(0, 3) == 0 ? Pick(values_) : values_.back());
      if (Product(next.sizes) <= kMaxElements) values_.push_back(next);
    }
    return Text(StrCat(values_.back().name, ", ", Pick(values_).name));
  }

 private:
  static constexpr int64_t kMaxElements = 6000;

  struct Named {
    std::string name;
    Ints sizes;
  };

  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  template <class T>
  T Pick(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }
  int64_t AxisOf(const Named& x) { return Between(0, std::ssize(x.sizes) - 1); }

  std::string Text(const std::string& outputs) const {
    return Substitute("graph($0) {\n$1  return $2\n}", absl::StrJoin(inputs_, ", "), body_,
                      outputs);
  }
  std::string TypeText(const Ints& sizes) const { return StrCat(" : ", dtype_, ToString(sizes)); }

  Named Input(const Ints& sizes) {
    const std::string name = StrCat("%in", inputs_.size());
    inputs_.push_back(name + TypeText(sizes));
    return {name, sizes};
  }

  Named Emit(const std::string& expression) {
    const std::string name = StrCat("%v", nodes_++);
    absl::StrAppend(&body_, "  ", name, " = ", expression, "\n");
    return {name, ParseGraph(Text(name)).outputs()[0]->type.sizes()};
  }

  Named Step(const Named& x) {
    switch (Between(0, 13)) {
      case 0: return Emit(StrCat(Pick<std::string>({"neg", "abs", "relu"}), "(", x.name, ")"));
      case 1: return Scale(x);
      case 2: return Combine(x, Partner(x));
      case 3: return Combine(x, Reduce(x));
      case 4: return Reduce(x);
      case 5: return Transpose(x);
      case 6: return Slice(x);
      case 7: return Pad(x);
      case 8: return Concat(x);
      case 9: return Window(x);
      case 10: return Multiply(x);
      case 11: return Convolve(x);
      default: return Reshape(x);
    }
  }

  Named Scale(const Named& x) {
    const Named factor = Emit(StrCat("constant() values=[", Between(-2, 3), "]", TypeText({})));
    return Emit(Substitute("mul($0, $1)", x.name, factor.name));
  }

  // An earlier value of the same size, or a new input that broadcasts.
  Named Partner(const Named& x) {
    for (const Named& other : values_) {
      if (other.name != x.name && Product(other.sizes) == Product(x.sizes)) {
        return Emit(StrCat("reshape(", other.name, ")", TypeText(x.sizes)));
      }
    }
    Ints sizes = x.sizes;
    for (int64_t& size : sizes) size = Between(0, 1) == 0 ? 1 : size;
    return Input(sizes);
  }

  Named Combine(const Named& a, const Named& b) {
    return Emit(
        Substitute("$0($1, $2)", Pick<std::string>({"add", "sub", "max", "min"}), a.name, b.name));
  }

  Named Reduce(const Named& x) {
    Ints axes = {AxisOf(x)};
    if (const int64_t other = AxisOf(x); other > axes[0]) axes.push_back(other);
    return Emit(Substitute("reduce$0($1) axes=$2", Pick<std::string>({"sum", "max", "min"}), x.name,
                           ToString(axes)));
  }

  Named Transpose(const Named& x) {
    Ints order = Range(0, std::ssize(x.sizes));
    std::ranges::shuffle(order, random_);
    return Emit(Substitute("transpose($0) order=$1", x.name, ToString(order)));
  }

  Named Reshape(const Named& x) {
    Ints sizes(Between(1, 4), 1);
    int64_t rest = Product(x.sizes);
    for (int64_t factor = 2; rest > 1; ++factor) {
      for (; rest % factor == 0; rest /= factor) sizes[random_() % sizes.size()] *= factor;
    }
    return Emit(StrCat("reshape(", x.name, ")", TypeText(sizes)));
  }

  Named Slice(const Named& x) {
    Ints offsets;
    Ints steps;
    Ints sizes;
    for (const int64_t size : x.sizes) {
      const int64_t skipped = Between(0, 1) * Between(0, size / 2);
      const auto step = Pick<int64_t>({1, 1, 1, -1, 2, -3});
      offsets.push_back(step > 0 ? skipped : size - 1 - skipped);
      steps.push_back(step);
      sizes.push_back(CeilDiv(size - skipped, std::abs(step)));
    }
    return Emit(Substitute("slice($0) starts=$1 steps=$2$3", x.name, ToString(offsets),
                           ToString(steps), TypeText(sizes)));
  }

  Named Pad(const Named& x) {
    Ints before;
    Ints sizes;
    for (const int64_t size : x.sizes) {
      before.push_back(Pick<int64_t>({0, 0, 1, 4}));
      sizes.push_back(before.back() + size + Pick<int64_t>({0, 0, 3, 4}));
    }
    return Emit(Substitute("pad($0, $1) before=$2$3", x.name, Input({}).name, ToString(before),
                           TypeText(sizes)));
  }

  Named Concat(const Named& x) {
    const int64_t axis = AxisOf(x);
    Ints sizes = x.sizes;
    sizes[axis] = Between(1, 8);
    std::vector<std::string> parts = {x.name, Input(sizes).name};
    if (Between(0, 1) == 0) parts.push_back(x.name);
    std::ranges::shuffle(parts, random_);
    return Emit(Substitute("concat($0) axis=$1", absl::StrJoin(parts, ", "), axis));
  }

  Named Window(const Named& x) {
    const int64_t axis = AxisOf(x);
    const int64_t step = Between(1, 2);
    Ints sizes = x.sizes;
    sizes.push_back(std::min<int64_t>(sizes[axis], 3));
    sizes[axis] = (sizes[axis] - sizes.back()) / step + 1;
    return Emit(Substitute("window($0) axes=[$1] steps=[$2] dilations=[1]$3", x.name, axis, step,
                           TypeText(sizes)));
  }

  Named Multiply(const Named& x) {
    if (x.sizes.size() < 2) return Reshape(x);
    if (Between(0, 2) == 0 && x.sizes.end()[-2] <= 40) {
      return Emit(Substitute("matmul($0, $0) transpose_b", x.name));
    }
    return Emit(Substitute("matmul($0, $1)", x.name, Input({x.sizes.back(), Between(1, 9)}).name));
  }

  Named Convolve(const Named& x) {
    if (x.sizes.size() < 3) return Reshape(x);
    const bool transposed = Between(0, 1) == 0;
    const int64_t groups = x.sizes[1] % 2 == 0 ? Between(1, 2) : 1;
    const int64_t filters = Between(1, 3);
    Ints weights =
        transposed ? Ints{x.sizes[1], filters} : Ints{filters * groups, x.sizes[1] / groups};
    Ints sizes = {x.sizes[0], filters * groups};
    Ints pads;
    Ints steps;
    Ints dilations;
    for (const int64_t size : std::span(x.sizes).subspan(2)) {
      weights.push_back(Between(1, 3));
      pads.push_back(Between(0, 2));
      steps.push_back(Between(1, 3));
      dilations.push_back(Between(1, 2));
      sizes.push_back((transposed ? size * steps.back() : CeilDiv(size, steps.back())) +
                      Between(0, 1));
    }
    return Emit(Substitute("$0($1, $2) pads=$3 strides=$4 dilations=$5$6",
                           transposed ? "convtranspose" : "conv", x.name, Input(weights).name,
                           ToString(pads), ToString(steps), ToString(dilations), TypeText(sizes)));
  }

  std::mt19937 random_;
  std::string dtype_;
  std::vector<std::string> inputs_;
  std::vector<Named> values_;
  std::string body_;
  int nodes_ = 0;
};

}  // namespace

std::string RandomGraph(int seed) { return GraphMaker(seed).Make(); }

}  // namespace opf
