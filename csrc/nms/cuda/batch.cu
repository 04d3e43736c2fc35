// multiclass_nms and detect in two launches: all warps filter, and then a block an image picks its best
// candidates, sorts only those, and suppresses among them until the cap is reached.
#include "nms/cuda/block.h"
#include "nms/cuda/filter.h"
#include "nms/head_source.h"

namespace yf::nms {
namespace {

constexpr int kShortlist = 4096, kStep = 1024;
constexpr int kCounterSpacing = 32;  // atomics on one cache line would queue behind each other

struct Candidates {
  Key* keys;  // `capacity` an image
  int32_t* counts;
  int64_t capacity;
};

// Lives in shared memory. All threads of the block must call pick().
struct Shortlist {
  Key keys[kShortlist];
  int32_t size;

  // Sorts the smallest of `all` from `from` on, at least kStep of them, into keys[0, size). Gives the key
  // that is next, or kHighestKey.
  YF_INLINE Key pick(const Key* all, int32_t count, Key from) {
    Key cut = kHighestKey;
    __syncthreads();
    if (threadIdx.x == 0) size = 0;
    for (int64_t first = 0; first < count; first += kStep) {
      Key loaded[kStep / kTile];
#pragma unroll
      for (int k = 0; k < kStep / kTile; ++k) {
        const int64_t at = first + k * kTile + threadIdx.x;
        loaded[k] = at < count ? all[at] : kHighestKey;
      }
      __syncthreads();
      const int32_t held = size;
      __syncthreads();
      if (held > kShortlist - kStep) {
        sort_block(keys, held);
        cut = keys[kStep];
        if (threadIdx.x == 0) size = kStep;
        __syncthreads();
      }
#pragma unroll
      for (int k = 0; k < kStep / kTile; ++k) {
        if (loaded[k] >= from && loaded[k] < cut) keys[atomicAdd(&size, 1)] = loaded[k];
      }
    }
    __syncthreads();
    sort_block(keys, size);
    return cut;
  }
};

template <class Source>
__global__ void __launch_bounds__(kTile, 2)
    suppress_images(const __grid_constant__ Source source, const Candidates candidates, const Options options,
                    const Detections found) {
  __shared__ Shortlist list;
  __shared__ Tile tile;
  const int64_t image = blockIdx.x;
  const auto group_of = [&](int64_t label) { return options.class_agnostic ? 0 : label; };
  const auto read_kept = [&](int64_t place) {
    const int64_t at = image * found.limit + place;
    return Candidate{reinterpret_cast<const Box*>(found.boxes)[at], group_of(found.labels[at])};
  };

  int32_t kept = 0;
  for (Key from = kLowestKey; from != kHighestKey && kept < found.limit;) {
    from = list.pick(candidates.keys + image * candidates.capacity,
                     candidates.counts[image * kCounterSpacing], from);
    for (int first = 0; first < list.size && kept < found.limit; first += kTile) {
      bool alive = first + static_cast<int>(threadIdx.x) < list.size;
      const Key key = alive ? list.keys[first + threadIdx.x] : 0;
      const int32_t index = id_of(key) / source.classes(), label = id_of(key) % source.classes();
      const Candidate own{alive ? source.box(image, index) : Box{}, group_of(label)};
      alive &= !tile.falls_to(kept, read_kept, own, alive, options.iou_threshold);
      const Tile::Verdict verdict = tile.settle(tile.threats(own, alive, options.iou_threshold), alive);
      if (verdict.place >= 0 && verdict.place < found.limit - kept) {
        write_detection(found, image, kept + verdict.place, own.box, score_of(key), label, index);
      }
      kept += min(verdict.kept, found.limit - kept);
      __syncthreads();  // the next tile reads these detections
    }
  }
  for (int64_t place = int64_t{kept} + threadIdx.x; place < found.limit; place += kTile) {
    write_padding(found, image, place);
  }
  if (threadIdx.x == 0) found.counts[image] = kept;
}

template <class Source>
__global__ void __launch_bounds__(kBlockThreads, 6)
    filter_images(const __grid_constant__ Source source, const Candidates candidates, const Options options,
                  int64_t batch) {
  const int64_t task = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kLanes;
  const int64_t per_image = ceil_div(source.boxes(), kLanes), image = task / per_image;
  if (image >= batch) return;
  const Appender sink{options, source.classes(), candidates.keys + image * candidates.capacity,
                      candidates.counts + image * kCounterSpacing};
  filter(source, image, task % per_image * kLanes, sink);
}

template <class Source>
void post_process(Device& device, const Source& source, const Options& options, const Detections& found) {
  const int64_t capacity = int64_t{source.boxes()} * (options.multi_label ? source.classes() : 1);
  const int64_t counter_bytes = found.batch * kCounterSpacing * sizeof(int32_t);
  if (capacity > 0 && found.batch > INT64_MAX / 16 / capacity) throw std::bad_alloc();
  char* memory = device.scratch<char>(counter_bytes + found.batch * capacity * sizeof(Key));
  const Candidates candidates{reinterpret_cast<Key*>(memory + counter_bytes),
                              reinterpret_cast<int32_t*>(memory), capacity};
  device.fill(memory, 0, counter_bytes);
  const int64_t warps = found.batch * ceil_div(source.boxes(), kLanes);
  device.launch(filter_images<Source>, ceil_div(warps, kBlockThreads / kLanes), kBlockThreads, source,
                candidates, options, found.batch);
  device.launch(suppress_images<Source>, found.batch, kTile, source, candidates, options, found);
}

}  // namespace

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found) {
  Device device(context);
  post_process(device, ScoreSource(boxes, scores), options, found);
}

void detect(const Context& context, const Plan& plan, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found) {
  Device device(context);
  post_process(device, HeadSource(device, plan, pred, options), options, found);
}

}  // namespace yf::nms
