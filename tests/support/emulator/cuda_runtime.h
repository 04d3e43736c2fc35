// Stands in for CUDA's header, so that the CUDA sources run unchanged on a CPU: one fiber a thread, one
// block at a time. Launches alternate between forward and backward order of blocks and threads, which
// exposes a result that depends on it. Warp operations take the full mask only.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#define __global__ inline
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10, kMaxParameterBytes = 4096;

struct Barrier {
  unsigned expected = 0, arrived = 0, generation = 0;

  void release_if_full() {
    if (arrived == 0 || arrived < expected) return;
    arrived = 0;
    ++generation;
  }
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarp];  // by the parity of the generation, since a lane can be one exchange ahead
};

// Where a fiber, or the scheduler, goes on from.
using Continuation = void* [5];

#define YF_SWITCHES_STACKS [[gnu::noinline, gnu::no_sanitize("address", "undefined")]] inline

YF_SWITCHES_STACKS void jump(Continuation to) { __builtin_longjmp(to, 1); }

// swapcontext() would make a system call at every switch.
YF_SWITCHES_STACKS void switch_to(Continuation to, Continuation from) {
  if (!__builtin_setjmp(from)) jump(to);
}

struct Fiber {
  Continuation continuation;
  std::unique_ptr<char[]> stack;
  const Barrier* waits_on;
  unsigned generation;
  bool done, can_resume;
};

inline std::mutex mutex;
inline std::function<void()> kernel;
inline Continuation scheduler;
inline Fiber fibers[kMaxThreads];
inline Warp warps[kMaxThreads / kWarp];
inline Barrier block;
inline bool backward, partial_mask;

inline void wait(Barrier& barrier) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_on = &barrier;
  self.generation = barrier.generation;
  ++barrier.arrived;
  barrier.release_if_full();
  switch_to(scheduler, self.continuation);
}

// Every lane's value. A lane that has returned never arrives, which shows as a deadlock.
template <class T>
const uint64_t* exchange(unsigned mask, T value) {
  partial_mask |= mask != 0xffffffffu;
  Warp& warp = warps[threadIdx.x / kWarp];
  uint64_t* values = warp.values[warp.barrier.generation % 2];
  values[threadIdx.x % kWarp] = 0;
  memcpy(&values[threadIdx.x % kWarp], &value, sizeof value);
  wait(warp.barrier);
  return values;
}

// A fiber runs its thread of one block after another.
inline void run_threads() {
  for (Fiber& self = fibers[threadIdx.x];; switch_to(scheduler, self.continuation)) {
    kernel();
    self.done = true;
    --block.expected;
    block.release_if_full();
  }
}

YF_SWITCHES_STACKS void start(Fiber& fiber) {
  ucontext_t context;
  fiber.stack.reset(new char[kStackBytes]);
  fiber.can_resume = true;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, run_threads, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// False on a deadlock.
inline bool run_block() {
  const unsigned threads = blockDim.x;
  block = {threads};
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    warps[i / kWarp].barrier = {kWarp};
    fiber.can_resume &= fiber.done;  // or a deadlock has left it inside a kernel
    fiber.waits_on = nullptr;
    fiber.done = false;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned i = 0; i < threads; ++i) {
      threadIdx = backward ? threads - 1 - i : i;
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.done || (fiber.waits_on && fiber.waits_on->generation == fiber.generation)) continue;
      fiber.can_resume ? switch_to(fiber.continuation, scheduler) : start(fiber);
      moved = true;
    }
  }
  return block.expected == 0;
}

template <class T, class Change>
T atomic(T* at, Change change) {
  const T old = *at;
  *at = change(old);
  return old;
}

}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= emulator::kMaxParameterBytes);
  const std::lock_guard<std::mutex> lock(emulator::mutex);
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (gridDim.x == 0 || blockDim.x == 0 || blockDim.x > emulator::kMaxThreads)
    return cudaErrorInvalidConfiguration;
  emulator::kernel = [&] { kernel(arguments...); };
  emulator::backward = !emulator::backward;
  emulator::partial_mask = false;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx = emulator::backward ? gridDim.x - 1 - i : i;
    if (!emulator::run_block() || emulator::partial_mask) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? "a barrier or warp operation that not all threads reach"
                                          : "invalid launch configuration";
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* address, int byte, size_t bytes, cudaStream_t) {
  memset(address, byte, bytes);
  return cudaSuccess;
}
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class T>
T __ldg(const T* at) {
  if (reinterpret_cast<uintptr_t>(at) % sizeof(T)) __builtin_trap();
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

// Blocks run one at a time, so one that waits for another would wait for ever.
inline void __nanosleep(unsigned) { __builtin_trap(); }
inline void __threadfence() {}
inline void __syncthreads() { emulator::wait(emulator::block); }
inline int __syncthreads_or(int vote) {
  static bool votes;
  __syncthreads();
  votes = false;
  __syncthreads();
  votes |= vote != 0;
  __syncthreads();
  return votes;
}
inline void __syncwarp(unsigned mask = 0xffffffffu) { emulator::exchange(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  memcpy(&value, emulator::exchange(mask, value) + lane % emulator::kWarp, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, (threadIdx.x % emulator::kWarp) ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool set) {
  const uint64_t* values = emulator::exchange(mask, set);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < emulator::kWarp; ++lane) bits |= static_cast<unsigned>(values[lane]) << lane;
  return bits;
}

inline unsigned __match_any_sync(unsigned mask, int value) {
  const uint64_t* values = emulator::exchange(mask, value);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < emulator::kWarp; ++lane) {
    bits |= unsigned{values[lane] == static_cast<unsigned>(value)} << lane;
  }
  return bits;
}

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return __builtin_clz(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

template <class T>
T atomicAdd(T* at, T x) {
  return emulator::atomic(at, [=](T old) { return old + x; });
}
template <class T>
T atomicExch(T* at, T x) {
  return emulator::atomic(at, [=](T) { return x; });
}
template <class T>
T atomicAnd(T* at, T x) {
  return emulator::atomic(at, [=](T old) { return old & x; });
}
template <class T>
T atomicOr(T* at, T x) {
  return emulator::atomic(at, [=](T old) { return old | x; });
}
template <class T>
T atomicMin(T* at, T x) {
  return emulator::atomic(at, [=](T old) { return std::min(old, x); });
}
template <class T>
T atomicMax(T* at, T x) {
  return emulator::atomic(at, [=](T old) { return std::max(old, x); });
}
