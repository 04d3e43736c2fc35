// Sorts a list's keys: a block for each run, with reading the scores fused in, and then many runs are merged
// at a time. That is two launches up to 131,072 keys.
#include "nms/cuda/sort.h"

namespace yf::nms {
namespace {

constexpr int kLanesPerKey = 8;

__global__ void __launch_bounds__(kTile, 2)
    sort_runs(const Tensor scores, int run, Key* runs, uint64_t* counters) {
  __shared__ BlockSort sorter;
  const int64_t first = int64_t{blockIdx.x} * run;
  const int size = min(scores.size[0] - first, int64_t{run});
  const Key* sorted = sorter.sort(size, [&](int i) { return read_key(scores, first + i); });
  for (int i = threadIdx.x; i < size; i += kTile) runs[first + i] = sorted[i];
  if (counters && blockIdx.x == 0 && threadIdx.x < 2) counters[threadIdx.x] = 0;
}

// A key gets kLanesPerKey threads, which share the runs that it is merged with.
__global__ void __launch_bounds__(kBlockThreads)
    merge_runs(const Key* from, Key* to, int64_t count, int64_t run, int64_t ways) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x,
                i = min(thread / kLanesPerKey, count - 1);
  const int64_t begin = i & -(ways * run), end = min(count, begin + ways * run), span = kRunsAtOnce * run;
  const Key key = from[i];
  uint32_t below = 0;
  for (int64_t first = begin + threadIdx.x % kLanesPerKey * span; first < end; first += kLanesPerKey * span) {
    below += count_below(from + first, end - first, run, key);
  }
  for (int distance = 1; distance < kLanesPerKey; distance *= 2)
    below += __shfl_xor_sync(kAllLanes, below, distance);
  if (thread == i * kLanesPerKey) to[begin + below] = key;
}

}  // namespace

const Key* sort_scores(Device& device, const Tensor& scores, Key* spare, uint64_t* counters) {
  const int64_t count = scores.size[0];
  const int64_t first_run =
      count <= 32 * kTile ? kTile : BlockSort::kCapacity;  // short runs fill more blocks
  // A merge costs a search in each of its runs, so a wide one pays only where it spares a launch.
  const int64_t ways = count <= 64 * first_run ? 64 : 16;
  Key *from = device.scratch<Key>(count), *to = spare;
  for (int64_t run = first_run; run < count; run *= ways) std::swap(from, to);  // to end in the scratch

  device.launch(sort_runs, ceil_div(count, first_run), kTile, scores, static_cast<int>(first_run), from,
                counters);
  for (int64_t run = first_run; run < count; run *= ways, std::swap(from, to)) {
    device.launch(merge_runs, ceil_div(count * kLanesPerKey, kBlockThreads), kBlockThreads, from, to, count,
                  run, ways);
  }
  return from;
}

}  // namespace yf::nms
