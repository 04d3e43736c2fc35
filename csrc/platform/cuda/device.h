// A GPU as a Device: everything is queued on torch's stream, and nothing waits. cpu/device.h describes the
// interface.
#pragma once

#include <stdexcept>
#include <string>

#include "platform/team.h"

namespace yf {

constexpr int kTaskElements = 64;  // short tasks, since a warp that waits for memory does nothing else
constexpr int kBlockThreads = 128;
constexpr int kTotalThreads = 512;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// __grid_constant__ lets a task index its captured arrays in place; otherwise each thread copies them.
// Without a stated number of blocks, ptxas spills a few registers to fit one block more.
template <int kTaskThreads, class Task>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_tasks(int64_t count, const __grid_constant__ Task task) {
  const int64_t i = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kTaskThreads;
  if (i < count) task(i);
}

template <int kWidth, class Finish>
__global__ void __launch_bounds__(kTotalThreads)
    run_total(const float* parts, int64_t count, const __grid_constant__ Finish finish) {
  __shared__ double of_warp[kTotalThreads / kLanes][kWidth];
  double totals[kWidth] = {};
  for (int64_t i = threadIdx.x; i < count; i += kTotalThreads) {
    for (int k = 0; k < kWidth; ++k) totals[k] += parts[i * kWidth + k];
  }
  for (int k = 0; k < kWidth; ++k) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      totals[k] += __shfl_xor_sync(kAllLanes, totals[k], distance);
    }
    if (is_leader()) of_warp[threadIdx.x / kLanes][k] = totals[k];
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kTotalThreads / kLanes; ++warp) {
    for (int k = 0; k < kWidth; ++k) totals[k] += of_warp[warp][k];
  }
  finish(totals);
}

class Device {
 public:
  // Python has made the device current for torch, and restores the earlier one.
  explicit Device(const Context& context) : context_(context) { check(cudaSetDevice(context.device)); }

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(context_.allocate(count * sizeof(T)));
  }

  static void prepare(void*, size_t) {}

  void fill(void* address, int byte, size_t bytes) {
    if (bytes > 0) check(cudaMemsetAsync(address, byte, bytes, stream()));
  }

  template <class T>
  const T* upload(const void* table, int64_t count) {
    if (!table) return nullptr;
    T* copy = scratch<T>(count);
    check(cudaMemcpyAsync(copy, table, count * sizeof(T), cudaMemcpyHostToDevice, stream()));
    return copy;
  }

  // Every kernel goes through here.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, const Arguments&... arguments) {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) throw std::length_error("the input needs more blocks than a CUDA grid holds");
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.stream = stream();
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  template <class Task>
  void each(int64_t count, int64_t, const Task& task) {
    launch(run_tasks<1, Task>, ceil_div(count, kBlockThreads), kBlockThreads, count, task);
  }

  template <class Task>
  void teams(int64_t count, int64_t, const Task& task) {
    launch(run_tasks<kLanes, Task>, ceil_div(count, kBlockThreads / kLanes), kBlockThreads, count, task);
  }

  template <int kWidth, class Finish>
  void total(const float* parts, int64_t count, const Finish& finish) {
    launch(run_total<kWidth, Finish>, 1, kTotalThreads, parts, count, finish);
  }

  static int32_t peek(const int32_t*) { return 0; }

  // The one call that waits: for results whose length depends on the data.
  template <class T>
  T wait_for(const T* value) {
    T copy;
    check(cudaMemcpyAsync(&copy, value, sizeof copy, cudaMemcpyDeviceToHost, stream()));
    check(cudaStreamSynchronize(stream()));
    return copy;
  }

 private:
  cudaStream_t stream() const { return reinterpret_cast<cudaStream_t>(context_.stream); }

  const Context& context_;
};

YF_INLINE int32_t atomic_add(int32_t* at, int32_t x) { return atomicAdd(at, x); }
YF_INLINE int32_t atomic_exchange(int32_t* at, int32_t x) { return atomicExch(at, x); }
YF_INLINE int32_t atomic_max(int32_t* at, int32_t x) { return atomicMax(at, x); }

}  // namespace yf
