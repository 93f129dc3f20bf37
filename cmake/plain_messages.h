// Protobuf's messages gain a field under ThreadSanitizer, but its library and ONNX's are built
// without that. So all who use them include this first.
#pragma once

#include "absl/base/config.h"
#undef ABSL_HAVE_THREAD_SANITIZER
