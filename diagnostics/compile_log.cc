#include "diagnostics/compile_log.h"

namespace opf {

Options CompileLog::Watching(Options options) {
  options.on_compiled = [this, before = options.on_compiled, asked = options.passes.precision,
                         is_first = std::make_shared<bool>(true)](Compiled& compiled,
                                                                  const PassOptions& used) {
    if (before) before(compiled, used);
    has_widened |= used.precision != asked;
    if (!std::exchange(*is_first, false)) return;
    graph = compiled.graph.Copy();
    remarks = compiled.remarks;
  };
  return options;
}

}  // namespace opf
