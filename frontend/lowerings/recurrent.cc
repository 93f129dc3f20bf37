// RNN, GRU and LSTM, unrolled over the sequence.
#include <map>

#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

// The hidden state, then an LSTM's cell state. Each is [batch, hidden].
using State = std::vector<Expr>;

// [features, gates * hidden]. Quantized ones have a scale, and their zero point is subtracted.
struct GateWeights {
  Expr matrix;
  std::optional<Expr> scale;

  Expr Project(Expr x) const {
    return scale ? DynamicallyQuantizedMatMul(x, matrix, *scale) : MatMul(x, matrix);
  }
};

// The parameters of one direction.
struct Cell {
  GateWeights recurrence;
  Expr recurrence_bias;  // [gates * hidden]
  std::vector<Activation> activations;
  std::optional<double> clip;
  std::optional<Expr> peepholes;  // An LSTM's.
  bool coupled;                   // An LSTM's forget gate is what its input gate leaves.
  bool linear_before_reset;       // A GRU's.
  // The weights and the bias of some gates, which all steps share.
  mutable std::map<std::pair<int64_t, int64_t>, std::pair<GateWeights, Expr>> slices;

  Expr Gate(Expr all, int64_t gate, int64_t count = 1) const {
    const Dim& hidden = recurrence.matrix.dim(0);
    return Slice(all, -1, hidden * gate, hidden * count);
  }
  Expr Recur(Expr hidden, int64_t gate, int64_t count) const {
    auto found = slices.find({gate, count});
    if (found == slices.end()) {
      GateWeights weights{Gate(recurrence.matrix, gate, count)};
      if (recurrence.scale) weights.scale = Gate(*recurrence.scale, gate, count);
      found = slices.insert({{gate, count}, {weights, Gate(recurrence_bias, gate, count)}}).first;
    }
    const auto& [weights, bias] = found->second;
    return weights.Project(hidden) + bias;
  }
  Expr Activate(int index, Expr x) const {
    return activations[index](clip ? Clamp(x, -*clip, *clip) : x);
  }
};

// In each step, `input` is the projected input: [batch, gates * hidden].
State RnnStep(const Cell& cell, Expr input, const State& state) {
  return {cell.Activate(0, input + cell.Recur(state[0], 0, 1))};
}

State GruStep(const Cell& cell, Expr input, const State& state) {
  const Expr hidden = state[0];
  const Expr gates = cell.Activate(0, cell.Gate(input, 0, 2) + cell.Recur(hidden, 0, 2));
  const Expr update = cell.Gate(gates, 0);
  const Expr reset = cell.Gate(gates, 1);
  const Expr recalled = cell.linear_before_reset ? reset * cell.Recur(hidden, 2, 1)
                                                 : cell.Recur(reset * hidden, 2, 1);
  return {(-update + 1) * cell.Activate(1, cell.Gate(input, 2) + recalled) + update * hidden};
}

State LstmStep(const Cell& cell, Expr input, const State& state) {
  const Expr all = input + cell.Recur(state[0], 0, 4);
  const auto gate = [&](int64_t index, Expr memory) {
    const Expr sum = cell.Gate(all, index);
    return cell.Activate(0,
                         cell.peepholes ? sum + cell.Gate(*cell.peepholes, index) * memory : sum);
  };
  const Expr remember = gate(0, state[1]);
  const Expr forget = cell.coupled ? -remember + 1 : gate(2, state[1]);
  const Expr memory = forget * state[1] + remember * cell.Activate(1, cell.Gate(all, 3));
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
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const std::vector<Expr> results =
          RunDirection(direction, Slice(inputs, -1, width_ * direction, width_));
      for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(results[i]);
    }
    Results results;
    for (const std::vector<Expr>& part : parts) {
      const Expr stacked = Stack(part, -3);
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
    if (!kind_.is_quantized)
      return {Transpose(Parameter(index, direction, {width_, features}), {1, 0})};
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

  Cell ReadCell(int64_t direction) const {
    Cell cell{.recurrence = ReadWeights(2, direction, hidden_),
              .recurrence_bias = Slice(Parameter(3, direction, {width_ * 2}), 0, width_, width_),
              .activations = ReadActivations(op_, kind_, directions_),
              .coupled = op_.Flag("input_forget"),
              .linear_before_reset = op_.Flag("linear_before_reset")};
    cell.activations.erase(cell.activations.begin(),
                           cell.activations.begin() + direction * std::ssize(kind_.activations));
    if (op_.Has("clip")) cell.clip = op_.Float("clip", 0);
    if (op_.has_input(7)) cell.peepholes = Parameter(7, direction, {hidden_ * 3});
    return cell;
  }

  // Past the end of its sequence a sample keeps its state, and gives zeros.
  Expr IfRunning(int64_t time, Expr running, Expr ended) const {
    if (!op_.has_input(4)) return running;
    const Expr lengths = Unsqueeze(op_.input(4, {x_.dim(1)}), {1});
    return Where(Apply(Op::kGreater, lengths, static_cast<double>(time)), running, ended);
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

  std::vector<Expr> RunDirection(int64_t direction, Expr inputs) const {
    const Cell cell = ReadCell(direction);
    State state;
    for (int i = 0; i < kind_.states; ++i) state.push_back(InitialState(5 + i, direction));
    const int64_t length = x_.dim(0).constant();
    if (length > kMaxSteps) throw Unsupported("more than ", kMaxSteps, " steps are not supported");
    std::vector<Expr> outputs(length, state[0]);
    for (int64_t step = 0; step < length; ++step) {
      const int64_t time = direction == 1 || direction_ == "reverse" ? length - 1 - step : step;
      const State next = kind_.step(cell, Select(inputs, 0, time), state);
      for (size_t i = 0; i < state.size(); ++i) state[i] = IfRunning(time, next[i], state[i]);
      outputs[time] = IfRunning(time, next[0], x_.Literal(0));
    }
    state.insert(state.begin(), length == 0 ? cell.Gate(inputs, 0) : Stack(outputs, 0));
    return state;
  }

  // Each step adds some thirty nodes.
  static constexpr int64_t kMaxSteps = 1 << 14;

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
