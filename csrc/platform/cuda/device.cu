#include "device.h"

namespace yf {

__global__ void do_nothing() {}

// Asking for a kernel's attributes loads its code, which fails on an old driver or an unknown GPU.
void probe(const Context& context) {
  const Device device(context);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, do_nothing));
}

}  // namespace yf
