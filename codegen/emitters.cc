#include "codegen/emitters.h"

#include <array>

namespace opf {

Emitters AllEmitters() {
  static const auto kAll = std::to_array<const Emitter*>(
      {&TheAttentionEmitter(), &TheConvEmitter(), &TheMatVecEmitter(), &TheGemmEmitter(),
       &TheCublasLtEmitter(), &TheCudnnEmitter(), &TheScanEmitter(), &TheIndexingEmitter(),
       &TheRowEmitter(), &TheLoopEmitter()});
  return kAll;
}

}  // namespace opf
