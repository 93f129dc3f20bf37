// RNN, GRU and LSTM. A short sequence is unrolled. Any other is a loop, which a plan may unroll.
#include <algorithm>
#include <map>

#include "frontend/lowerings/quantization.h"
#include "ir/graph/loop.h"

namespace opf {
namespace {

// The hidden state, then an LSTM's cell state. Each is [directions, batch, hidden].
using State = std::vector<Expr>;

// [features, columns], after an axis of directions if there are several. Quantized ones have a
// scale, and their zero point is subtracted.
struct GateWeights {
  Expr matrix;
  std::optional<Expr> scale;

  Expr Project(Expr x) const {
    if (scale) return DynamicallyQuantizedMatMul(x, matrix, *scale);
    return x.builder().Emit(Op::kMatMul, {Convert(x, matrix.dtype()), matrix}, attr::MatMul{},
                            {x.dtype()});
  }
};

// The parameters of the directions that take their steps together.
struct Cell {
  Dim hidden;
  GateWeights recurrence;
  Expr recurrence_bias;  // [directions, 1, gates * hidden]
  std::vector<Activation> activations;
  std::optional<double> clip;
  std::optional<Expr> peepholes;  // An LSTM's.
  bool coupled;                   // An LSTM's forget gate is what its input gate leaves.
  bool linear_before_reset;       // A GRU's.
  // The weights and the bias of some gates, which all steps share.
  mutable std::map<int64_t, std::pair<GateWeights, Expr>> interleaved;

  Expr Gate(Expr all, int64_t gate) const { return Slice(all, -1, hidden * gate, hidden); }

  // The gates of one unit become neighbours, 1, 2 or 4 of them, which a GEMM's epilogue can
  // combine.
  Expr Interleave(Expr all, int64_t first, int64_t count) const {
    std::vector<Expr> gates;
    gates.reserve(Neighbours(count));
    for (int64_t gate = 0; gate < Neighbours(count); ++gate)
      gates.push_back(Gate(all, first + gate % count));
    Shape shape = all.shape();
    shape.back() = hidden * Neighbours(count);
    return Reshape(Stack(gates, -1), shape);
  }
  static int64_t Neighbours(int64_t gates) { return gates == 3 ? 4 : gates; }

  // What the hidden state adds to each of `count` gates.
  std::vector<Expr> Recur(Expr state, int64_t first, int64_t count) const {
    auto found = interleaved.find(first);
    if (found == interleaved.end()) {
      GateWeights weights{Interleave(recurrence.matrix, first, count)};
      if (recurrence.scale) weights.scale = Interleave(*recurrence.scale, first, count);
      found =
          interleaved.insert({first, {weights, Interleave(recurrence_bias, first, count)}}).first;
    }
    const auto& [weights, bias] = found->second;
    const Expr sums = weights.Project(state) + bias;
    std::vector<Expr> gates;
    gates.reserve(count);
    for (int64_t gate = 0; gate < count; ++gate)
      gates.push_back(Slice(sums, -1, gate, hidden, Neighbours(count)));
    return gates;
  }
  Expr Activate(int index, Expr x) const {
    return activations[index](clip ? Clamp(x, -*clip, *clip) : x);
  }
};

// In each step, `input` is the projected input: [directions, batch, gates * hidden].
State RnnStep(const Cell& cell, Expr input, const State& state) {
  return {cell.Activate(0, input + cell.Recur(state[0], 0, 1)[0])};
}

State GruStep(const Cell& cell, Expr input, const State& state) {
  const Expr hidden = state[0];
  const std::vector<Expr> recurred = cell.Recur(hidden, 0, cell.linear_before_reset ? 3 : 2);
  const Expr update = cell.Activate(0, cell.Gate(input, 0) + recurred[0]);
  const Expr reset = cell.Activate(0, cell.Gate(input, 1) + recurred[1]);
  const Expr recalled =
      cell.linear_before_reset ? reset * recurred[2] : cell.Recur(reset * hidden, 2, 1)[0];
  return {(-update + 1) * cell.Activate(1, cell.Gate(input, 2) + recalled) + update * hidden};
}

State LstmStep(const Cell& cell, Expr input, const State& state) {
  const std::vector<Expr> recurred = cell.Recur(state[0], 0, 4);
  const auto sum = [&](int64_t index) { return cell.Gate(input, index) + recurred[index]; };
  const auto gate = [&](int64_t index, Expr memory) {
    return cell.Activate(
        0, cell.peepholes ? sum(index) + cell.Gate(*cell.peepholes, index) * memory : sum(index));
  };
  const Expr remember = gate(0, state[1]);
  const Expr forget = cell.coupled ? -remember + 1 : gate(2, state[1]);
  const Expr memory = forget * state[1] + remember * cell.Activate(1, sum(3));
  return {gate(1, memory) * cell.activations[2](memory), memory};
}

struct CellKind {
  int64_t gates;
  int states;
  std::vector<std::string> activations;
  State (*step)(const Cell&, Expr, const State&);
  bool is_quantized = false;
};

// For all directions. Each alpha and beta goes to the next activation that takes one.
std::vector<Activation> ReadActivations(OnnxOp& op, const CellKind& kind, int64_t directions) {
  const std::vector<std::string> names = op.StringList("activations");
  const size_t count = kind.activations.size() * directions;
  if (!names.empty() && names.size() < count)
    throw InvalidInput("it needs ", count, " activations");
  const std::vector<double> all_alphas = op.FloatList("activation_alpha");
  const std::vector<double> all_betas = op.FloatList("activation_beta");
  std::span<const double> alphas = all_alphas;
  std::span<const double> betas = all_betas;
  std::vector<Activation> activations;
  activations.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string& name =
        names.empty() ? kind.activations[i % kind.activations.size()] : names[i];
    activations.push_back(NamedActivation(name, alphas, betas));
  }
  return activations;
}

class Recurrence {
 public:
  Recurrence(OnnxOp& op, const CellKind& kind)
      : op_(op),
        kind_(kind),
        direction_(op.Choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        batch_first_(op.Flag("layout")),
        x_(MoveAxis(op.InputOfRank(0, 3), batch_first_ ? 1 : 0, 0)),
        hidden_(op.Has("hidden_size") ? op.Positive("hidden_size")
                                      : op.input(2).dim(kind.is_quantized ? -2 : -1)),
        width_(hidden_ * kind.gates) {}

  // The hidden states of all steps, then each part of the last state.
  Results Run() const {
    std::vector<std::vector<Expr>> parts(1 + kind_.states);
    const Expr inputs = ProjectInputs();
    const Ints all = Range(0, directions_);
    for (const Ints& group :
         TakeStepsTogether() ? std::vector<Ints>{all} : std::vector<Ints>{{0}, {1}}) {
      const std::vector<Expr> results = RunDirections(group, inputs);
      for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(results[i]);
    }
    Results results;
    for (const std::vector<Expr>& part : parts) {
      const Expr stacked = Concat(part, -3);
      results.push_back(batch_first_ ? MoveAxis(stacked, -2, 0) : stacked);
    }
    return results;
  }

 private:
  Expr Parameter(int index, int64_t direction, const Shape& shape) const {
    if (!op_.has_input(index)) return Expand(x_.Literal(0), shape);
    return Select(op_.input(index, Join({directions_}, shape)), 0, direction);
  }

  // Input 1 or 2. Quantized weights come transposed, with their scales in input 8 or 10.
  GateWeights ReadWeights(int index, int64_t direction, const Dim& features) const {
    if (!kind_.is_quantized) {
      // 16-bit weights stay as they are stored, and only the sums are wide.
      const Expr wide = op_.input(index, {directions_, width_, features});
      const Node& source = *wide->producer;
      const Expr stored = source.op == Op::kConvert && wide.dtype() == DType::kF32
                              ? op_.builder().Wrap(source.operands[0])
                              : wide;
      return {Transpose(Select(stored, 0, direction), {1, 0})};
    }
    const auto per_column = [&](int input) {
      const Shape shape =
          op_.input(input).rank() == 1 ? Shape{directions_} : Shape{directions_, width_};
      return Expand(Select(op_.input(input, shape), 0, direction), {width_});
    };
    const Expr codes = Select(op_.input(index, {directions_, features, width_}), 0, direction);
    const int scale = 6 + 2 * index;
    return {Cast(codes, DType::kI32) - Cast(per_column(scale + 1), DType::kI32), per_column(scale)};
  }

  Expr InitialState(int index, int64_t direction) const {
    if (!batch_first_ || !op_.has_input(index))
      return Parameter(index, direction, {x_.dim(1), hidden_});
    return Select(op_.input(index, {x_.dim(1), directions_, hidden_}), 1, direction);
  }

  // One batched matmul then serves both. Quantized ones each have the range of their own state.
  bool TakeStepsTogether() const {
    const std::vector<std::string> names = op_.StringList("activations");
    const auto half = std::ssize(names) / 2;
    return directions_ == 1 ||
           (!kind_.is_quantized && !op_.Has("activation_alpha") && !op_.Has("activation_beta") &&
            (names.empty() || half == std::ssize(kind_.activations)) &&
            std::equal(names.begin(), names.begin() + half, names.begin() + half));
  }

  bool RunsBackwards(int64_t direction) const { return direction == 1 || direction_ == "reverse"; }
  // Between the order of time and that of the steps.
  Expr Ordered(Expr x, int64_t direction) const {
    return RunsBackwards(direction) ? Slice(x, 0, x.dim(0) - 1, x.dim(0), -1) : x;
  }

  static Expr StackEach(const Ints& group, int64_t axis, const std::function<Expr(int64_t)>& part) {
    std::vector<Expr> parts;
    std::ranges::transform(group, std::back_inserter(parts), part);
    return Stack(parts, axis);
  }

  Cell ReadCell(const Ints& group) const {
    const auto as_rows = [&](int index, const Dim& size) {
      return StackEach(group, 0, [&](int64_t direction) {
        return Reshape(Parameter(index, direction, {size}), {1, size});
      });
    };
    const auto matrix = [&](int64_t direction) {
      return ReadWeights(2, direction, hidden_).matrix;
    };
    Cell cell{.hidden = hidden_,
              .recurrence = group.size() == 1 ? ReadWeights(2, group[0], hidden_)
                                              : GateWeights{StackEach(group, 0, matrix)},
              .recurrence_bias = Slice(as_rows(3, width_ * 2), -1, width_, width_),
              .activations = ReadActivations(op_, kind_, directions_),
              .coupled = op_.Flag("input_forget"),
              .linear_before_reset = op_.Flag("linear_before_reset")};
    cell.activations.erase(cell.activations.begin(),
                           cell.activations.begin() + group[0] * std::ssize(kind_.activations));
    if (op_.Has("clip")) cell.clip = op_.Float("clip", 0);
    if (op_.has_input(7)) cell.peepholes = as_rows(7, hidden_ * 3);
    return cell;
  }

  // Whether each sample is within its sequence, if the lengths are given.
  std::optional<Expr> IsRunning(const Ints& group, Expr step) const {
    if (!op_.has_input(4)) return std::nullopt;
    const Expr times = StackEach(group, 0, [&](int64_t direction) {
      return Reshape(RunsBackwards(direction) ? op_.builder().Size(x_.dim(0) - 1) - step : step,
                     {1, 1});
    });
    const Expr lengths = Unsqueeze(op_.input(4, {x_.dim(1)}), {1});
    return Apply(Op::kGreater, lengths, Cast(times, lengths.dtype()));
  }

  // Returns the step's output. Past the end of its sequence a sample keeps its state, and gives
  // zeros.
  Expr TakeStep(const Cell& cell, const Ints& group, Expr step, Expr input, State& state) const {
    const State next = kind_.step(cell, input, state);
    const std::optional<Expr> is_running = IsRunning(group, step);
    for (size_t i = 0; i < state.size(); ++i)
      state[i] = is_running ? Where(*is_running, next[i], state[i]) : next[i];
    return Convert(is_running ? Where(*is_running, next[0], x_.Literal(0)) : next[0],
                   cell.recurrence.scale ? x_.dtype() : cell.recurrence.matrix.dtype());
  }

  // These two give the outputs of all steps, and leave the last state.
  Expr Unroll(const Cell& cell, const Ints& group, Expr inputs, State& state) const {
    std::vector<Expr> outputs;
    for (const int64_t step : Range(0, inputs.dim(0).constant())) {
      outputs.push_back(
          TakeStep(cell, group, op_.builder().Size(step), Select(inputs, 0, step), state));
    }
    return outputs.empty() ? cell.Gate(inputs, 0) : Stack(outputs, 0);
  }

  Expr Repeat(const Cell& cell, const Ints& group, Expr inputs, State& state) const {
    const Dim length = inputs.dim(0);
    if (length.is_constant()) ExpectLoopToEnd(length.constant() - 1);
    const LoopTracer tracer(op_.builder(), {state.begin(), state.end()});
    for (size_t i = 0; i < state.size(); ++i) state[i] = tracer.state(i);
    const Expr input =
        op_.builder().Emit(Op::kTake, {inputs, tracer.iteration()}, attr::Take{.in_range = true});
    const Expr output = TakeStep(cell, group, tracer.iteration(), input, state);
    std::vector<Value*> outputs(state.begin(), state.end());
    outputs.push_back(output);
    const auto results = tracer.Finish(outputs, length, /*has_condition=*/false);
    if (!results) throw Unsupported("the sizes of its state are not known");
    state.assign(results->begin(), results->end() - 1);
    return results->back();
  }

  // One matmul for all steps and directions: [sequence, batch, directions * gates * hidden].
  Expr ProjectInputs() const {
    std::vector<Expr> matrices;
    std::vector<Expr> scales;
    std::vector<Expr> biases;
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const GateWeights own = ReadWeights(1, direction, x_.dim(2));
      matrices.push_back(own.matrix);
      if (own.scale) scales.push_back(*own.scale);
      biases.push_back(Slice(Parameter(3, direction, {width_ * 2}), 0, 0, width_));
    }
    GateWeights all{Concat(matrices, 1)};
    if (!scales.empty()) all.scale = Concat(scales, 0);
    return all.Project(x_) + Concat(biases, 0);
  }

  std::vector<Expr> RunDirections(const Ints& group, Expr projected) const {
    const Cell cell = ReadCell(group);
    State state;
    for (int i = 0; i < kind_.states; ++i)
      state.push_back(StackEach(group, 0, [&](int64_t own) { return InitialState(5 + i, own); }));
    const bool is_short = x_.dim(0).is_constant() && x_.dim(0).constant() <= kFewSteps;
    const Expr inputs = StackEach(group, 1, [&](int64_t direction) {
      return Ordered(Slice(projected, -1, width_ * direction, width_), direction);
    });
    const Expr all =
        is_short ? Unroll(cell, group, inputs, state) : Repeat(cell, group, inputs, state);
    const Expr in_time = StackEach(group, 1, [&](int64_t direction) {
      return Ordered(Select(all, 1, direction - group[0]), direction);
    });
    state.insert(state.begin(), Convert(in_time, x_.dtype()));
    return state;
  }

  static constexpr int64_t kFewSteps = 4;

  OnnxOp& op_;
  const CellKind& kind_;
  std::string direction_;
  int64_t directions_;
  bool batch_first_;
  Expr x_;  // [sequence, batch, features]
  Dim hidden_;
  Dim width_;  // Of all gates.
};

}  // namespace

void AddRecurrent(LoweringTable& table) {
  const auto add = [&](const std::string& name, const CellKind& kind) {
    table.Add(name, Form::kWidened, [kind](OnnxOp& op) { return Recurrence(op, kind).Run(); });
  };
  add("RNN", {1, 1, {"Tanh"}, RnnStep});
  add("GRU", {3, 1, {"Sigmoid", "Tanh"}, GruStep});
  add("LSTM", {4, 2, {"Sigmoid", "Tanh", "Tanh"}, LstmStep});
  add("com.microsoft.DynamicQuantizeLSTM", {4, 2, {"Sigmoid", "Tanh", "Tanh"}, LstmStep, true});
}

}  // namespace opf
