// Picks the fastest candidate of each launch, on the values that the launch really gets.
#pragma once

#include "runtime/executable.h"

namespace opf {

struct TuningSteps {
  bool shows_progress = false;
  bool times_whole_runs = false;  // See whole_runs.h.
};

// A candidate may win only if it agrees with the first. Choices are kept as artifacts.
void Tune(Executable& executable, const PortBuffers& ports, Gpu& gpu, TuningSteps steps);
// The same without a run. False if a launch has candidates that were never timed.
bool TakeStoredChoices(Executable& executable, Gpu& gpu);
// Those that tuning the plan will load.
std::vector<const KernelCall*> KernelsToTune(const Plan& plan, Gpu& gpu);

// Everything that the times of a launch's candidates depend on.
std::string TuningKey(const Launch& launch, const Gpu& gpu);

// Whether two plans of one model give outputs that are near enough for neither to be plainly wrong.
bool GiveTheSame(Executable& a, Executable& b, const PortBuffers& ports, Gpu& gpu);

}  // namespace opf
