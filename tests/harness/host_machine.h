// Runs launches with no GPU: generated kernels through the host's compiler, with every access
// checked for bounds and alignment, and library calls by what their description means.
#pragma once

#include <map>
#include <string>

#include "harness/host_launch.h"
#include "harness/oracle.h"

namespace opf {

class HostMachine : public Machine {
 public:
  explicit HostMachine(std::string_view target = "h100") : device_(DescribeTarget(target)) {}

  DeviceDescription description() const override { return device_; }
  void Load(const std::vector<const Launch*>& launches) override;
  int CountCandidates(const Launch& launch) override;
  bool Run(const Launch& launch, int candidate,
           const std::vector<GuardedBytes*>& arguments) override;

 private:
  bool RunKernel(const KernelCall& call, int inputs, const std::vector<GuardedBytes*>& arguments,
                 bool is_backward);

  DeviceDescription device_;
  std::map<std::string, void (*)(HostLaunch*, bool)> entries_;  // By source.
};

}  // namespace opf
