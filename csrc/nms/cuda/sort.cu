// Sorts a list's keys: a block for each run, with reading the scores fused in, and then many runs are merged
// at a time. That is two launches up to 131,072 keys.
#include "nms/cuda/sort.h"

namespace yf::nms {
namespace {

__global__ void __launch_bounds__(kTile, 2)
    sort_runs(const Tensor scores, int run, Key* runs, uint64_t* counters) {
  __shared__ BlockSort sorter;
  const int64_t first = int64_t{blockIdx.x} * run;
  const int size = min(scores.size[0] - first, int64_t{run});
  const Key* sorted = sorter.sort(size, [&](int i) { return read_key(scores, first + i); });
  for (int i = threadIdx.x; i < size; i += kTile) runs[first + i] = sorted[i];
  if (counters && blockIdx.x == 0 && threadIdx.x < 2) counters[threadIdx.x] = 0;
}

// Merges each kRunsAtOnce << lanes_log2 runs. A key gets 1 << lanes_log2 threads, which share those runs.
__global__ void __launch_bounds__(kBlockThreads)
    merge_runs(const Key* from, Key* to, int64_t count, int64_t run, int lanes_log2) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, lanes = 1 << lanes_log2;
  const int64_t i = min(thread >> lanes_log2, count - 1), span = kRunsAtOnce * run;
  const int64_t begin = i & -(lanes * span), first = begin + (thread & (lanes - 1)) * span;
  const Key key = from[i];
  uint32_t below = first < count ? count_below(from + first, count - first, run, key) : 0;
  for (int distance = 1; distance < lanes; distance *= 2)
    below += __shfl_xor_sync(kAllLanes, below, distance);
  if (thread == i * lanes) to[begin + below] = key;
}

}  // namespace

const Key* sort_scores(Device& device, const Tensor& scores, Key* spare, uint64_t* counters) {
  const int64_t count = scores.size[0];
  const int64_t first_run =
      count <= 32 * kTile ? kTile : BlockSort::kCapacity;  // short runs fill more blocks
  // A merge costs a search in each of its runs, so a wide one pays only where it spares a launch.
  int lanes_log2 = 0;
  while ((kRunsAtOnce * first_run << lanes_log2) < count) ++lanes_log2;
  if (lanes_log2 > 4) lanes_log2 = 2;
  const int64_t ways = kRunsAtOnce << lanes_log2;
  Key *from = device.scratch<Key>(count), *to = spare;
  for (int64_t run = first_run; run < count; run *= ways) std::swap(from, to);  // to end in the scratch

  device.launch(sort_runs, ceil_div(count, first_run), kTile, scores, static_cast<int>(first_run), from,
                counters);
  for (int64_t run = first_run; run < count; run *= ways, std::swap(from, to)) {
    device.launch(merge_runs, ceil_div(count << lanes_log2, kBlockThreads), kBlockThreads, from, to, count,
                  run, lanes_log2);
  }
  return from;
}

}  // namespace yf::nms
