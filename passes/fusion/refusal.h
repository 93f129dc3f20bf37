// Why nodes cannot be one kernel. A search gives that as a value.
#pragma once

#include <string>
#include <utility>
#include <variant>

namespace opf {

struct Refusal {
  enum class Kind {
    kOtherEmitter,  // The next one is to be asked.
    // What an emitter cannot do.
    kOperand,       // Its main loop reads that from memory.
    kEpilogue,      // Its main loop's result cannot be used like that.
    kShapes,        // Results or reductions do not share their rows.
    kOtherThread,   // A value is held by another thread.
    kTooLarge,      // For registers, shared memory or a kernel's parameters.
    kRepeatedWork,  // Loads or arithmetic would multiply.
    // What the fuser finds by itself.
    kStep,
    kSwitchedOff,
    kCycle,
    kStoredView,
    kPreparedOnce,
    kSlower,
  };

  Kind kind;
  std::string reason;
  std::string advice;  // What a user can do about it.
};

template <class Result>
class OrRefusal {
 public:
  OrRefusal(Result result) : held_(std::move(result)) {}     // NOLINT(google-explicit-constructor)
  OrRefusal(Refusal refusal) : held_(std::move(refusal)) {}  // NOLINT(google-explicit-constructor)

  explicit operator bool() const { return held_.index() == 0; }
  Result& operator*() { return std::get<0>(held_); }
  const Result& operator*() const { return std::get<0>(held_); }
  Result* operator->() { return &**this; }
  const Result* operator->() const { return &**this; }
  const Refusal& refusal() const { return std::get<1>(held_); }

 private:
  std::variant<Result, Refusal> held_;
};

}  // namespace opf
