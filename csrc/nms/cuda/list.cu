// NMS on one list. Reading the boxes, testing pairs and compacting the result are one kernel, so no n x n
// mask is ever stored. A list of one tile is also sorted there, and takes a single launch.
//
// A longer list is sorted first, and gets a block per tile. The tiles work at once: each tests its own pairs,
// and then the boxes that earlier tiles keep, as these appear. Only their last step is taken in turn.
#include "nms/cuda/tile.h"

namespace yf::nms {
namespace {

// Both start at 0.
struct Chain {
  uint64_t progress;  // tiles finished << 32 | boxes kept by them
  uint64_t tickets;
};

YF_INLINE uint64_t load_acquire(const uint64_t* from) {
#ifdef __CUDA_ARCH__
  uint64_t value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
#else
  return *from;
#endif
}

YF_INLINE void store_release(uint64_t* to, uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("st.release.gpu.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
#else
  *to = value;
#endif
}

template <class Rule>
struct List : ListReader<Rule> {
  bool greedy;
  const Key* sorted;  // null if the list is one tile
  Candidate<Rule>* kept;
  int64_t* keep;
  Chain* chain;
};

template <class Rule>
__global__ void __launch_bounds__(kTile, 1) suppress_tiles(const __grid_constant__ List<Rule> list) {
  __shared__ SortOrTile<Rule> shared;
  __shared__ uint64_t ticket, progress;
  const int32_t count = list.scores.size[0];
  const Key* sorted = list.sorted;
  int32_t number = 0;
  if (count <= kTile) {
    sorted = shared.sorter.sort(count, [&](int i) { return read_key(list.scores, i); });
  } else {
    // Tiles are handed out in the order in which blocks start, so a block only ever waits for running ones.
    if (threadIdx.x == 0)
      ticket = atomicAdd(reinterpret_cast<unsigned long long*>(&list.chain->tickets), 1ull);
    __syncthreads();
    number = ticket;
  }

  const int32_t first = number * kTile, size = min(count - first, +kTile);
  const int32_t index = static_cast<int>(threadIdx.x) < size ? id_of(sorted[first + threadIdx.x]) : 0;
  const Candidate<Rule> own = list.read(index);
  Tile<Rule> tile(shared.tile, list.rule, size, own);
  tile.compare(list.greedy);
  if (!list.greedy) tile.suppress_by(first, [&](int32_t k) { return list.read(id_of(list.sorted[k])); });

  int32_t finished = 0, kept = 0;
  while (finished < number) {
    if (threadIdx.x == 0) {
      while (static_cast<int32_t>((progress = load_acquire(&list.chain->progress)) >> 32) == finished)
        __nanosleep(20);
    }
    __syncthreads();  // passes on to the whole block what that thread has acquired
    const Candidate<Rule>* news = list.kept + kept;
    const int32_t added = static_cast<uint32_t>(progress) - kept;
    finished = progress >> 32, kept += added;
    tile.suppress_by(list.greedy ? added : 0, [=](int32_t k) { return news[k]; });
  }

  const auto verdict = tile.finish();
  if (verdict.place >= 0) {
    list.kept[kept + verdict.place] = own;
    list.keep[kept + verdict.place] = index;
  }
  __syncthreads();  // so that one thread's release covers the writes of all
  if (threadIdx.x == 0) {
    store_release(&list.chain->progress,
                  uint64_t{number + 1u} << 32 | static_cast<uint32_t>(kept + verdict.kept));
  }
}

template <class Rule>
int64_t suppress(Device& device, const Tensor& boxes, const Tensor& scores, const Tensor& groups,
                 const Rule& rule, bool greedy, int64_t* keep) {
  const int64_t count = scores.size[0];
  Chain* chain = device.scratch<Chain>(1);
  const Key* sorted = count <= kTile ? nullptr : sort_scores(device, scores, keep, &chain->progress);
  const List<Rule> list{{boxes, scores, groups, rule},          greedy, sorted,
                        device.scratch<Candidate<Rule>>(count), keep,   chain};
  device.launch(suppress_tiles<Rule>, ceil_div(count, kTile), kTile, list);
  return static_cast<uint32_t>(device.wait_for(&chain->progress));
}

}  // namespace

int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const RuleOptions& options, bool greedy,
                  const Tensor& keep) {
  if (scores.size[0] == 0) return 0;
  Device device(context);
  const auto run = [&](const auto& rule) {
    return suppress(device, boxes, scores, groups.value_or(Tensor{}), rule, greedy, keep.as<int64_t>());
  };
  return is_rotated(boxes) ? with_rule<Rotated>(options, run) : run(IouRule{options.threshold});
}

}  // namespace yf::nms
