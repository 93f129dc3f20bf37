// The functions of CUDA's driver that its runtime does not offer.
#pragma once

#include "runtime/cuda/cuda.h"
#include "support/error.h"

namespace opf {

template <class Function>
Function* FindInDriver(const char* name) {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, 13000, cudaEnableDefault),
        "looking for a function of the driver");
  if (function == nullptr) throw DeviceError("the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace opf
