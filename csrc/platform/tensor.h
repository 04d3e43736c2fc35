// What crosses from Python into the kernels. Python has checked devices, types and shapes by then.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace yf {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16, kFloat64, kInt32, kInt64, kUInt8 };

// Of any type but kUInt8, which only masks have.
constexpr int item_size(DType type) {
  if (type == DType::kFloat16 || type == DType::kBFloat16) return 2;
  return type == DType::kFloat32 || type == DType::kInt32 ? 4 : 8;
}

// An address and the type found there. Offsets from it count elements.
struct Data {
  void* address;
  DType type;
};

struct Tensor {
  static constexpr int kMaxDims = 5;

  Data data;
  int dims;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];

  template <class T>
  T* as() const {
    return static_cast<T*>(data.address);
  }

  int64_t elements() const {
    int64_t count = 1;
    for (int i = 0; i < dims; ++i) count *= size[i];
    return count;
  }

  size_t bytes() const { return elements() * item_size(data.type); }  // if it is dense
};

// Where a call runs: `threads` on the CPU, the rest on a GPU.
struct Context {
  int threads = 1;
  int device = 0;
  uintptr_t stream = 0;

  // A GPU's scratch memory comes from torch's allocator, which a CUDA graph can capture. Python hands over an
  // arena with the call, and is called back only for an array that does not fit.
  mutable char* arena = nullptr;
  mutable size_t arena_left = 0;
  std::function<void*(size_t)> allocate_in_python;

  void* allocate(size_t bytes) const {
    if (bytes == 0) return nullptr;
    constexpr size_t kAlignment = 256;  // as cudaMalloc's
    const size_t padded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (padded > arena_left) return allocate_in_python(bytes);
    arena += padded;
    arena_left -= padded;
    return arena - padded;
  }
};

// Throws, with the cause, if this module's kernels cannot run there.
void probe(const Context& context);

extern const char* const kSourceHash;

}  // namespace yf
