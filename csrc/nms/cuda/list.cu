// nms and batched_nms in three launches: sort runs of keys, merge them, and suppress tile by tile. The tiles
// work at once, each against the boxes kept so far, and only their last step is taken in turn.
#include "nms/cuda/block.h"

namespace yf::nms {
namespace {

constexpr int kLeastRun = 1024, kMostRun = 4096;

// A chain's counters, which start at 0.
struct Chain {
  unsigned long long progress;  // tiles settled << 32 | boxes kept by them
  int32_t tickets;
};

__global__ void __launch_bounds__(kTile) sort_runs(const Tensor scores, int run, Key* sorted, Chain* chain) {
  __shared__ Key keys[kMostRun];
  const int64_t first = int64_t{blockIdx.x} * run;
  const int size = min(scores.size[0] - first, int64_t{run});
  for (int i = threadIdx.x; i < size; i += kTile) {
    keys[i] = make_key(get(scores.data, (first + i) * scores.stride[0]), first + i);
  }
  sort_block(keys, size);
  for (int i = threadIdx.x; i < size; i += kTile) sorted[first + i] = keys[i];
  if (blockIdx.x == 0 && threadIdx.x == 0) *chain = {};
}

// A key's rank is the number of smaller keys in all runs.
YF_INLINE int64_t rank_of(Key key, const Key* sorted, int64_t count, int run) {
  int64_t rank = 0;
  for (int64_t first = 0; first < count; first += run) {
    int below = 0;
    for (int step = run; step > 0; step /= 2) {
      const int next = below + step;
      if (next <= min(count - first, int64_t{run}) && sorted[first + next - 1] < key) below = next;
    }
    rank += below;
  }
  return rank;
}

struct List {
  Tensor boxes, groups;  // groups has no dimensions if there are none
  const int32_t* order;
  Candidate* kept;
  int64_t* keep;
  Chain* chain;
  float threshold;
};

// Another block wrote it, so it must not come from this multiprocessor's cache.
YF_INLINE Candidate read_fresh(const volatile Candidate& from) {
  return {{from.box.x1, from.box.y1, from.box.x2, from.box.y2}, from.group};
}

// Tiles are handed out in the order in which blocks start, so a block only ever waits for running ones.
__global__ void __launch_bounds__(kTile) suppress_tiles(const List list) {
  __shared__ Tile tile;
  __shared__ int32_t ticket;
  __shared__ unsigned long long seen;
  if (threadIdx.x == 0) ticket = atomicAdd(&list.chain->tickets, 1);
  __syncthreads();

  const int64_t rank = int64_t{ticket} * kTile + threadIdx.x;
  bool alive = rank < list.boxes.size[0];
  const int32_t index = alive ? list.order[rank] : 0;
  Candidate own{};
  if (alive) {
    own.box = read_box(list.boxes.data, index * list.boxes.stride[0], list.boxes.stride[1]);
    own.group = list.groups.dims ? read_group(list.groups, index) : 0;
  }
  const Tile::Threats threats = tile.threats(own, alive, list.threshold);

  volatile unsigned long long* progress = &list.chain->progress;
  int32_t settled = 0, kept = 0;
  while (settled < ticket) {
    __syncthreads();
    if (threadIdx.x == 0) {
      while (static_cast<int32_t>((seen = *progress) >> 32) == settled) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
    const Candidate* news = list.kept + kept;
    const int32_t count = static_cast<uint32_t>(seen) - kept;
    settled = seen >> 32;
    kept += count;
    alive &= !tile.falls_to(
        count, [=](int64_t i) { return read_fresh(news[i]); }, own, alive, list.threshold);
  }

  const Tile::Verdict verdict = tile.settle(threats, alive);
  if (verdict.place >= 0) {
    list.kept[kept + verdict.place] = own;
    list.keep[kept + verdict.place] = index;
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    *progress = (ticket + 1ull) << 32 | static_cast<uint32_t>(kept + verdict.kept);
  }
}

}  // namespace

int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, float iou_threshold, const Tensor& keep) {
  const int64_t count = scores.size[0];
  if (count == 0) return 0;
  Device device(context);
  // One allocation, since each is a call into Python.
  char* memory = device.scratch<char>(sizeof(Chain) + count * (sizeof(Candidate) + sizeof(int32_t)));
  auto* chain = reinterpret_cast<Chain*>(memory);
  auto* kept = reinterpret_cast<Candidate*>(chain + 1);
  auto* order = reinterpret_cast<int32_t*>(kept + count);

  Key* sorted = keep.as<Key>();  // the keys are done with before the first index is written
  const int run = count <= 32 * kLeastRun ? kLeastRun : kMostRun;
  device.launch(sort_runs, ceil_div(count, run), kTile, scores, run, sorted, chain);
  device.each(
      count, 0, YF_TASK(int64_t i) { order[rank_of(sorted[i], sorted, count, run)] = id_of(sorted[i]); });
  const List list{boxes, groups.value_or(Tensor{}), order, kept, keep.as<int64_t>(), chain, iou_threshold};
  device.launch(suppress_tiles, ceil_div(count, kTile), kTile, list);
  return static_cast<uint32_t>(device.wait_for(&chain->progress));
}

}  // namespace yf::nms
