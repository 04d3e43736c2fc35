// Wraps glibc's header of this name, for nvcc only.
//
// glibc declares C23's new functions noexcept: sinpi and cospi from 2.41, rsqrt from 2.42. CUDA before 13.2
// declares them without, and nvcc then rejects every source. The kernels call none of them, so glibc is told
// to leave them out. There is no include guard, because math.h includes this once for each floating type.
#pragma GCC system_header

#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
