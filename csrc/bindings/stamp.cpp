// A file of its own, so that a new hash recompiles nothing else.
#include "platform/tensor.h"

const char* const yf::kSourceHash = YF_SOURCE_HASH;
