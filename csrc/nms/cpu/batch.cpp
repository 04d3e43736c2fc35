// multiclass_nms and detect: shortlist each image's best candidates, and suppress among them until the cap is
// reached. If a shortlist runs out first, the image is scanned again for a longer one. Filtering, sorting,
// decoding and suppressing are one task per image, so that most candidates are never sorted or decoded.
#include <atomic>
#include <numeric>

#include "nms/cpu/kept.h"
#include "nms/cpu/kept_shapes.h"
#include "nms/cpu/scan.h"
#include "nms/head_source.h"

namespace yf::nms {
namespace {

constexpr int64_t kLeastShortlist = 4096, kShortlistGrowth = 8;
constexpr int64_t kScoresWorthAThread = 1 << 17;

template <class Source, class Rule>
class Image {
 public:
  Image(const Source& source, const Rule& rule, int64_t image, const Options& options,
        const Detections& found)
      : source_(source),
        image_(image),
        found_(found),
        grouped_(!options.class_agnostic && source.classes() > 1),
        kept_(Context{}, rule, grouped_,
              min(int64_t{found.limit},
                  int64_t{source.boxes()} * (options.multi_label ? source.classes() : 1))) {}

  bool is_full() const { return count_ == found_.limit; }

  // Sorts about as many keys as the cap is likely to need, and more only if it needs more.
  void suppress(Key* keys, int64_t count) {
    while (count > 0 && !is_full()) {
      Device one_thread{Context{}};
      const int64_t room = found_.limit - count_;
      const int64_t wanted = Block::kSize + max(room * (fed_ + 1) / (count_ + 1) / 4 * 5, fed_ / 2);
      if (count < 2 * wanted) {
        sort_keys(one_thread, keys, count);
        return suppress_sorted(keys, count, 0);
      }
      const Key cut = estimate_key(keys, count, wanted);
      Key* best = one_thread.scratch<Key>(count);
      const int64_t size = filter_keys(keys, keys + count, best, between(kLowestKey, cut)) - best;
      sort_keys(one_thread, best, size);
      suppress_sorted(best, size, count - size);
      if (!is_full()) count = filter_keys(keys, keys + count, keys, between(cut, kHighestKey)) - keys;
    }
  }

  void finish() {
    found_.counts[image_] = count_;
    const int64_t at = image_ * found_.limit + count_, rest = found_.limit - count_;
    std::fill_n(found_.boxes + at * sizeof(InputOf<Rule>) / sizeof(float),
                rest * sizeof(InputOf<Rule>) / sizeof(float), 0.0f);
    std::fill_n(found_.scores + at, rest, 0.0f);
    std::fill_n(found_.labels + at, rest, -1);
    std::fill_n(found_.indices + at, rest, -1);
  }

 private:
  void suppress_sorted(const Key* keys, int64_t count, int64_t coming) {
    for (int64_t i = 0; i < min(count, int64_t{Source::kBoxesAhead}); ++i)
      source_.prefetch_box(image_, index_of(keys[i]));
    for (int64_t first = 0; first < count && !is_full(); first += Block::kSize) {
      suppress_block(keys + first, count - first, coming);
    }
  }

  // id / classes. A multiplication vectorises, and float64 is exact enough for 31 bits.
  YF_INLINE int32_t index_of(Key key) const { return (id_of(key) + 0.5) * per_class_; }

  // The first block of `sorted` keys.
  void suppress_block(const Key* keys, int64_t sorted, int64_t coming) {
    const int size = min(sorted, int64_t{Block::kSize});
    block_.resize(size);
    const int known = min(sorted, int64_t{Block::kSize + Source::kBoxesAhead});
    int32_t indices[Block::kSize + Source::kBoxesAhead], labels[Block::kSize];
    for (int i = 0; i < known; ++i) indices[i] = index_of(keys[i]);
    for (int i = 0; i < size; ++i) {
      labels[i] = id_of(keys[i]) - indices[i] * classes_;
      block_.groups[i] = grouped_ ? labels[i] : 0;
    }
    for (int i = 0; i < size; ++i) {
      if (i + Source::kBoxesAhead < known) source_.prefetch_box(image_, indices[i + Source::kBoxesAhead]);
      block_.boxes[i] = source_.box(image_, indices[i]);
    }
    fed_ += size;
    const Detections found = found_;
    int32_t count = count_;
    for (uint64_t bits = kept_.feed(block_, sorted - size + coming); bits && count < found.limit;
         bits &= bits - 1) {
      const int i = __builtin_ctzll(bits);
      write_detection(found, image_, count++, block_.boxes[i], score_of(keys[i]), labels[i], indices[i]);
    }
    count_ = count;
  }

  const Source& source_;
  int64_t image_, fed_ = 0;
  const Detections& found_;
  uint32_t classes_ = source_.classes();
  double per_class_ = 1.0 / classes_;
  bool grouped_;
  int32_t count_ = 0;
  using KeptBoxes = std::conditional_t<std::is_same_v<Rule, IouRule>, Kept, KeptShapes<Rule>>;
  Candidates<InputOf<Rule>> block_;
  KeptBoxes kept_;
};

template <class Source>
void post_process(const Context& context, const Source& source, const Options& options,
                  const Detections& found) {
  Device device(context);
  const int64_t boxes = source.boxes(), scores = boxes * source.classes(), threads = device.threads();
  const int64_t capacity = min(scores, max(kLeastShortlist, kShortlistGrowth * found.limit));

  const auto shortlist = [&](int64_t image, int64_t begin, int64_t end, int64_t length, Key from) {
    Shortlist list(options, source.classes(), scores, length, from);
    Scan<typename Source::Scores>(source, image, options.multi_label, list).run(begin, end);
    return list;
  };
  const auto finish = [&](int64_t i, Shortlist list) {
    with_rule<BoxOf<Source>>(options.rule, [&](const auto& rule) {
      Image image(source, rule, i, options, found);
      image.suppress(list.keys(), list.size());
      for (int64_t length = capacity; !image.is_full() && list.cut() != kHighestKey;) {
        length = min(scores, length * kShortlistGrowth);
        list = shortlist(i, 0, boxes, length, list.cut());
        image.suppress(list.keys(), list.size());
      }
      image.finish();
    });
  };

  // A small batch is cut into parts that the threads share evenly. The result does not depend on the cut.
  const int64_t even = found.batch < 4 * threads ? threads / std::gcd(threads, found.batch) : 1;
  const int64_t parts = min(even, 1 + scores / kScoresWorthAThread), cost = 2000 + scores / parts / 4;
  if (parts == 1) {
    return device.each(found.batch, cost,
                       [&](int64_t i) { finish(i, shortlist(i, 0, boxes, capacity, kLowestKey)); });
  }
  std::vector<std::optional<Shortlist>> lists(found.batch * parts);
  std::vector<std::atomic<int64_t>> done(found.batch);
  device.each(lists.size(), cost, [&](int64_t task) {
    const int64_t i = task / parts, part = task % parts;
    lists[task] = shortlist(i, boxes * part / parts, boxes * (part + 1) / parts, capacity, kLowestKey);
    if (++done[i] < parts) return;
    for (int64_t other = i * parts; other < (i + 1) * parts; ++other) {
      if (other != task) lists[task]->merge(*lists[other]);
    }
    finish(i, std::move(*lists[task]));
  });
}

}  // namespace

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found) {
  if (is_rotated(boxes)) return post_process(context, RotatedScoreSource(boxes, scores), options, found);
  post_process(context, ScoreSource(boxes, scores), options, found);
}

void detect(const Context& context, const Plan& plan, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found) {
  Device device(context);
  if (RotatedHeadSource::is_for(plan)) {
    return post_process(context, RotatedHeadSource(device, plan, pred, options), options, found);
  }
  post_process(context, HeadSource(device, plan, pred, options), options, found);
}

}  // namespace yf::nms
