// The CPU as a Device: scratch memory, and loops over OpenMP's threads. cuda/device.h is its twin.
// Tasks are cut by the size of the problem, never by the thread count, so results do not depend on it.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <vector>

#include "platform/team.h"

namespace yf {

// A team's task: so many predicted boxes, or so many elements of a streaming pass. A lane adds up its share
// of a stream in float32, so fewer lanes get shorter tasks.
constexpr int kTaskBoxes = 1024, kTaskElements = 1024 * kLanes;

#define YF_ON_CPU(...) __VA_ARGS__

class Device {
 public:
  explicit Device(const Context& context) : threads_(context.threads) {}

  int threads() const { return threads_; }

  // Uninitialised memory that lasts as long as this Device.
  template <class T>
  T* scratch(int64_t count) {
    const size_t bytes = count * sizeof(T);
    blocks_.push_back(std::unique_ptr<char[]>(new char[bytes]));
    prepare(blocks_.back().get(), bytes);
    return reinterpret_cast<T*>(blocks_.back().get());
  }

  // Call before first writing to a fresh buffer. It asks for huge pages, which spare most of the faults.
  static void prepare(void* address, size_t bytes);

  void fill(void* address, int byte, size_t bytes);

  // Where tasks find a Head's table. Null stays null.
  template <class T>
  static const T* upload(const T* table, int64_t) {
    return table;
  }

  // task(i) for every i below count, each on one lane. `cost` is the rough time of one task, in nanoseconds.
  template <class Task>
  void each(int64_t count, int64_t cost, const Task& task) {
    teams(count, cost, task);
  }

  // task(i) for every i below count, each on a whole team.
  template <class Task>
  void teams(int64_t count, int64_t cost, const Task& task) {
    const auto range = [](const void* erased, int64_t begin, int64_t end) {
      const Task local = *static_cast<const Task*>(erased);  // a copy, which no store can alias
      for (int64_t i = begin; i < end; ++i) local(i);
    };
    run(count, cost, range, &task);
  }

  // The same on a whole block each, whose teams share out the work. A GPU's multiprocessor has room for
  // kResident blocks or more, so fewer get more registers.
  template <int kResident = 4, class Task>
  void blocks(int64_t count, int64_t cost, const Task& task) {
    teams(count, cost, task);
  }

  // teams() where earlier tasks have left the count, which is at most `limit`, in memory.
  template <class Task>
  void teams_up_to(const int32_t* count, int64_t, int64_t cost, const Task& task) {
    teams(*count, cost, task);
  }

  // teams() for task(i, sums), which adds to kWidth zeroed Floats. Their sums go to rows of `parts`, at most
  // one per task, for total(). Gives the number of rows.
  template <int kWidth, class Task>
  int64_t sum_teams(int64_t count, int64_t cost, float* parts, const Task& task) {
    teams(count, cost, [=](int64_t i) {
      Floats sums[kWidth] = {};
      task(i, sums);
      for (int k = 0; k < kWidth; ++k) parts[i * kWidth + k] = sum_lanes(sums[k]);
    });
    return count;
  }

  // finish(totals) on one lane, with the column sums of parts[count][kWidth], added in a fixed order.
  template <int kWidth, class Finish>
  void total(const float* parts, int64_t count, const Finish& finish) {
    double totals[kWidth] = {};
    for (int64_t i = 0; i < count; ++i) {
      for (int k = 0; k < kWidth; ++k) totals[k] += parts[i * kWidth + k];
    }
    finish(totals);
  }

  // A value that tasks wrote, where reading it means no wait; a GPU gives 0.
  static int32_t peek(const int32_t* value) { return *value; }
  static constexpr bool kCanPeek = true;

 private:
  void run(int64_t count, int64_t cost, void (*range)(const void*, int64_t, int64_t), const void* task);

  int threads_;
  std::vector<std::unique_ptr<char[]>> blocks_;
};

// Each gives the value that was there before.
YF_INLINE int32_t atomic_add(int32_t* at, int32_t x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
YF_INLINE int32_t atomic_exchange(int32_t* at, int32_t x) {
  return __atomic_exchange_n(at, x, __ATOMIC_RELAXED);
}
YF_INLINE int32_t atomic_max(int32_t* at, int32_t x) {
  int32_t seen = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (seen < x && !__atomic_compare_exchange_n(at, &seen, x, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return seen;
}

}  // namespace yf
