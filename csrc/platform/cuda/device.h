// A GPU as a Device: everything is queued on torch's stream, and nothing waits. cpu/device.h describes the
// interface.
#pragma once

#include <stdexcept>
#include <string>

#include "platform/team.h"

namespace yf {

// Short tasks, since a warp that waits for memory does nothing else.
constexpr int kTaskBoxes = kLanes, kTaskElements = 8 * 4 * kLanes;
constexpr int kBlockThreads = 128, kBlockWarps = kBlockThreads / kLanes;
constexpr int kTotalThreads = 256;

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

template <int kResident, class Task>
__global__ void __launch_bounds__(kBlockTeams* kLanes, kResident)
    run_blocks(const __grid_constant__ Task task) {
  task(blockIdx.x);
}

template <class Task>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_counted(const int32_t* count, const __grid_constant__ Task task) {
  const int64_t first = int64_t{blockIdx.x} * kBlockWarps + team_index(), end = *count;
  for (int64_t i = first; i < end; i += int64_t{gridDim.x} * kBlockWarps) task(i);
}

// Every lane gets the sums over each run of kRun lanes. The shuffles of all the sums overlap.
template <int kRun = kLanes, class T, int kWidth>
YF_INLINE void sum_over_lanes(T (&sums)[kWidth]) {
  YF_UNROLL
  for (int distance = kRun / 2; distance > 0; distance /= 2) {
    T other[kWidth];
    YF_UNROLL
    for (int k = 0; k < kWidth; ++k) other[k] = __shfl_xor_sync(kAllLanes, sums[k], distance);
    YF_UNROLL
    for (int k = 0; k < kWidth; ++k) sums[k] += other[k];
  }
}

// Thread 0 gets the sums over a block of kWarps, added in a fixed order.
template <int kWarps, class T, int kWidth>
YF_INLINE void sum_over_block(T (&sums)[kWidth]) {
  __shared__ T of_warp[kWidth][kWarps];
  sum_over_lanes(sums);
  YF_UNROLL
  for (int k = 0; k < kWidth; ++k) {
    if (is_leader()) of_warp[k][team_index()] = sums[k];
  }
  __syncthreads();
  if (team_index() > 0) return;
  YF_UNROLL
  for (int k = 0; k < kWidth; ++k) sums[k] = of_warp[k][lane_index() % kWarps];
  sum_over_lanes<kWarps>(sums);
}

template <int kWidth, class Task>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_sums(int64_t count, float* parts, const __grid_constant__ Task task) {
  const int64_t i = int64_t{blockIdx.x} * kBlockWarps + team_index();
  float sums[kWidth] = {};
  if (i < count) task(i, sums);
  sum_over_block<kBlockWarps>(sums);
  YF_UNROLL
  for (int k = 0; k < kWidth; ++k) {
    if (threadIdx.x == 0) parts[int64_t{blockIdx.x} * kWidth + k] = sums[k];
  }
}

// Consumer cards are slow in float64, so only a thread's running total, whose error would grow with the
// count, is one. The rest is added as a tree.
template <int kWidth, class Finish>
__global__ void __launch_bounds__(kTotalThreads)
    run_total(const float* parts, int64_t count, const __grid_constant__ Finish finish) {
  double totals[kWidth] = {};
  for (int64_t i = threadIdx.x; i < count; i += 4 * kTotalThreads) {
    float rows[4][kWidth];
    YF_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int64_t row = min(i + j * kTotalThreads, count - 1);
      YF_UNROLL
      for (int k = 0; k < kWidth; ++k) rows[j][k] = parts[row * kWidth + k];
    }
    YF_UNROLL
    for (int k = 0; k < kWidth; ++k) {
      const auto part = [&](int j) { return i + j * kTotalThreads < count ? rows[j][k] : 0.0f; };
      totals[k] += (part(0) + part(1)) + (part(2) + part(3));
    }
  }
  float sums[kWidth];
  for (int k = 0; k < kWidth; ++k) sums[k] = static_cast<float>(totals[k]);
  sum_over_block<kTotalThreads / kLanes>(sums);
  for (int k = 0; k < kWidth; ++k) totals[k] = sums[k];
  if (threadIdx.x == 0) finish(totals);
}

#define YF_ON_CPU(...)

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
  const T* upload(const T* table, int64_t count) {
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
    launch(run_tasks<kLanes, Task>, ceil_div(count, kBlockWarps), kBlockThreads, count, task);
  }

  template <int kResident = 4, class Task>
  void blocks(int64_t count, int64_t, const Task& task) {
    launch(run_blocks<kResident, Task>, count, kBlockTeams * kLanes, task);
  }

  template <class Task>
  void teams_up_to(const int32_t* count, int64_t limit, int64_t, const Task& task) {
    constexpr int64_t kEnoughToFillAGpu = 2048;
    launch(run_counted<Task>, min(ceil_div(limit, kBlockWarps), kEnoughToFillAGpu), kBlockThreads, count,
           task);
  }

  template <int kWidth, class Task>
  int64_t sum_teams(int64_t count, int64_t, float* parts, const Task& task) {
    const int64_t rows = ceil_div(count, kBlockWarps);
    launch(run_sums<kWidth, Task>, rows, kBlockThreads, count, parts, task);
    return rows;
  }

  template <int kWidth, class Finish>
  void total(const float* parts, int64_t count, const Finish& finish) {
    launch(run_total<kWidth, Finish>, 1, kTotalThreads, parts, count, finish);
  }

  static int32_t peek(const int32_t*) { return 0; }
  static constexpr bool kCanPeek = false;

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
