// The system headers that most sources need. Parsing them is a third of a CPU module's build, so the build
// precompiles this file and puts it ahead of each source. A source still includes what it uses.
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>
