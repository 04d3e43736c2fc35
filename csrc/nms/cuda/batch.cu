// multiclass_nms and detect in two launches, with no wait for the host. First all warps filter (filter.h).
// Then a block per image selects its best candidates, sorts those, decodes their boxes, suppresses among them
// and writes the padded result. That is one kernel because it can then stop at max_detections: most
// candidates are never sorted, and their boxes never read.
#include "nms/cuda/filter.h"
#include "nms/head_source.h"

namespace yf::nms {
namespace {

constexpr int kCounterSpacing = 32;  // atomics on one cache line would queue behind each other

// Every score may pass, so each needs room for a key. A batch that would need more goes in several parts.
constexpr int64_t kMostKeyBytes = 256 << 20;

// Those of the images from `first_image` on.
struct Candidates {
  Key* keys;        // `capacity` per image
  Key* selected;    // BlockSort::kCapacity per image
  int32_t* counts;  // for the whole batch
  int64_t capacity, first_image;

  YF_INLINE Key* keys_of(int64_t image) const { return keys + (image - first_image) * capacity; }
  YF_INLINE int32_t* count_of(int64_t image) const { return counts + image * kCounterSpacing; }
};

template <class Source>
__global__ void __launch_bounds__(kBlockThreads, 4)
    filter_images(const __grid_constant__ Source source, const Candidates candidates, const Options options) {
  __shared__ Key waiting[kBlockWarps][Appender::kCapacity], best[kBlockWarps][kLanes];
  const uint32_t blocks_per_image = (source.boxes() + (kBlockThreads - 1u)) / kBlockThreads;
  const int64_t image = candidates.first_image + blockIdx.x / blocks_per_image;
  const uint32_t begin = blockIdx.x % blocks_per_image * kBlockThreads + team_index() * kLanes;
  if (begin >= static_cast<uint32_t>(source.boxes())) return;
  Appender sink(options, source.classes(), waiting[team_index()], candidates.keys_of(image),
                candidates.count_of(image));
  filter(source, image, begin, options.multi_label, best[team_index()], sink);
}

template <class Source, class Rule>
__global__ void __launch_bounds__(kTile, 1)
    suppress_images(const __grid_constant__ Source source, const __grid_constant__ Rule rule,
                    const Candidates candidates, bool class_agnostic, const Detections found) {
  using AnyBox = InputOf<Rule>;
  constexpr int kMostWanted = BlockSort::kCapacity * 5 / 8;
  __shared__ SortOrTile<Rule> shared;
  const int64_t image = candidates.first_image + blockIdx.x;
  const auto candidate = [&](const AnyBox& box, int64_t label) {
    return Candidate<Rule>{rule.shape(box), class_agnostic ? 0 : label};
  };
  const auto read_kept = [&](int32_t place) {
    const int64_t at = image * found.limit + place;
    return candidate(reinterpret_cast<const AnyBox*>(found.boxes)[at], found.labels[at]);
  };

  int32_t kept = 0;
  int wanted = min(int64_t{found.limit} * 2 + 128, int64_t{kMostWanted});
  for (Key from = kLowestKey; from != kHighestKey && kept < found.limit; wanted = kMostWanted) {
    const auto best =
        shared.sorter.select(candidates.keys_of(image), *candidates.count_of(image), from, wanted);
    from = best.next;
    // The tiles are about to take the sorter's memory. A thread reads back only what it wrote.
    Key* const selected = candidates.selected + int64_t{blockIdx.x} * BlockSort::kCapacity;
    for (int i = threadIdx.x; i < best.size; i += kTile) selected[i] = best.keys[i];
    for (int first = 0; first < best.size && kept < found.limit; first += kTile) {
      const int left = best.size - first;
      const Key key = static_cast<int>(threadIdx.x) < left ? selected[first + threadIdx.x] : 0;
      const int32_t index = id_of(key) / source.classes(), label = id_of(key) - index * source.classes();
      const AnyBox box = static_cast<int>(threadIdx.x) < left ? source.box(image, index) : AnyBox{};
      Tile<Rule> tile(shared.tile, rule, min(left, +kTile), candidate(box, label));
      tile.suppress_by(kept, read_kept);
      const auto verdict = tile.finish();
      if (verdict.place >= 0 && verdict.place < found.limit - kept) {
        write_detection(found, image, kept + verdict.place, box, score_of(key), label, index);
      }
      kept += min(verdict.kept, found.limit - kept);
    }
  }
  for (int64_t place = int64_t{kept} + threadIdx.x; place < found.limit; place += kTile) {
    write_padding<AnyBox>(found, image, place);
  }
  if (threadIdx.x == 0) found.counts[image] = kept;
}

template <class Source>
void post_process(Device& device, const Source& source, const Options& options, const Detections& found) {
  const int64_t capacity = int64_t{source.boxes()} * (options.multi_label ? source.classes() : 1);
  const int64_t most =
      max(kMostKeyBytes / int64_t{sizeof(Key)} / (capacity + BlockSort::kCapacity), int64_t{1});
  const int64_t part = min(found.batch, most);
  Candidates candidates{device.scratch<Key>(part * capacity),
                        device.scratch<Key>(part * BlockSort::kCapacity),
                        device.scratch<int32_t>(found.batch * kCounterSpacing), capacity, 0};
  device.fill(candidates.counts, 0, found.batch * kCounterSpacing * sizeof(int32_t));
  const typename Source::Scores& scores = source;
  for (; candidates.first_image < found.batch; candidates.first_image += part) {
    const int64_t images = min(part, found.batch - candidates.first_image);
    device.launch(filter_images<typename Source::Scores>, images * ceil_div(source.boxes(), kBlockThreads),
                  kBlockThreads, scores, candidates, options);
    with_rule<BoxOf<Source>>(options.rule, [&](const auto& rule) {
      device.launch(suppress_images<Source, std::decay_t<decltype(rule)>>, images, kTile, source, rule,
                    candidates, options.class_agnostic, found);
    });
  }
}

}  // namespace

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found) {
  Device device(context);
  if (is_rotated(boxes)) return post_process(device, RotatedScoreSource(boxes, scores), options, found);
  post_process(device, ScoreSource(boxes, scores), options, found);
}

void detect(const Context& context, const Plan& plan, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found) {
  Device device(context);
  if (RotatedHeadSource::is_for(plan)) {
    return post_process(device, RotatedHeadSource(device, plan, pred, options), options, found);
  }
  post_process(device, HeadSource(device, plan, pred, options), options, found);
}

}  // namespace yf::nms
