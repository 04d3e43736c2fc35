// multiclass_nms and detect: shortlist each image's best candidates, and suppress among them until the cap is
// reached. If a shortlist runs out first, the image is scanned again for a longer one.
#include <numeric>

#include "nms/head_source.h"
#include "nms_kept.h"
#include "nms_scan.h"
#include "nms_sort.h"

namespace yf::nms {
namespace {

constexpr int64_t kLeastShortlist = 4096, kShortlistGrowth = 8;
constexpr int64_t kScoresWorthAThread = 1 << 16;

template <class Source>
class Image {
 public:
  Image(const Source& source, int64_t image, const Options& options, const Detections& found)
      : source_(source),
        image_(image),
        found_(found),
        kept_(options.iou_threshold, !options.class_agnostic && source.classes() > 1) {}

  bool is_full() const { return count_ == found_.limit; }

  void suppress(std::vector<Key>& keys) {
    const int64_t size = keys.size();
    Device one_thread{Context{}};
    sort_keys(one_thread, keys.data(), size);
    kept_.expect(min(size, int64_t{found_.limit - count_}), size);
    for (int64_t first = 0; first < size && !is_full(); first += Kept::kBlock) {
      suppress_block(&keys[first], min(size - first, int64_t{Kept::kBlock}));
    }
  }

  void finish() {
    found_.counts[image_] = count_;
    for (int32_t place = count_; place < found_.limit; ++place) write_padding(found_, image_, place);
  }

 private:
  void suppress_block(const Key* keys, int size) {
    Box boxes[Kept::kBlock];
    int32_t indices[Kept::kBlock], labels[Kept::kBlock];
    for (int i = 0; i < size; ++i) {
      indices[i] = id_of(keys[i]) / source_.classes();
      labels[i] = id_of(keys[i]) % source_.classes();
    }
    for (int i = 0; i < size; ++i) boxes[i] = source_.box(image_, indices[i]);
    for (uint64_t bits = kept_.feed(boxes, labels, size); bits && !is_full(); bits &= bits - 1) {
      const int i = __builtin_ctzll(bits);
      write_detection(found_, image_, count_++, boxes[i], score_of(keys[i]), labels[i], indices[i]);
    }
  }

  const Source& source_;
  int64_t image_;
  const Detections& found_;
  Kept kept_;
  int32_t count_ = 0;
};

template <class Source>
void post_process(const Context& context, const Source& source, const Options& options,
                  const Detections& found) {
  Device device(context);
  const int64_t boxes = source.boxes(), scores = boxes * source.classes(), threads = device.threads();
  const int64_t capacity = max(kLeastShortlist, kShortlistGrowth * found.limit);
  // A small batch is cut into parts that the threads share evenly. The result does not depend on the cut.
  const int64_t even = found.batch < 4 * threads ? threads / std::gcd(threads, found.batch) : 1;
  const int64_t parts = min(even, 1 + scores / kScoresWorthAThread);

  std::vector<Shortlist> lists(found.batch * parts, Shortlist(options, source.classes(), capacity));
  device.each(lists.size(), 200 + scores / parts / 4, [&](int64_t i) {
    Shortlist list = lists[i];  // a local, since neighbours in `lists` share cache lines
    Scan(source, i / parts, options.multi_label, list)
        .run(boxes * (i % parts) / parts, boxes * (i % parts + 1) / parts);
    lists[i] = std::move(list);
  });

  int64_t candidates = 0;
  for (Shortlist& list : lists) candidates += list.keys().size();
  device.each(found.batch, found.limit + 30 * candidates / max(found.batch, 1), [&](int64_t i) {
    Shortlist list = std::move(lists[i * parts]);
    for (int64_t part = 1; part < parts; ++part) list.merge(lists[i * parts + part]);
    Image image(source, i, options, found);
    image.suppress(list.keys());
    for (int64_t longer = capacity; !image.is_full() && list.cut() != kHighestKey;) {
      list = Shortlist(options, source.classes(), longer *= kShortlistGrowth, list.cut());
      Scan(source, i, options.multi_label, list).run(0, boxes);
      image.suppress(list.keys());
    }
    image.finish();
  });
}

}  // namespace

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found) {
  post_process(context, ScoreSource(boxes, scores), options, found);
}

void detect(const Context& context, const Head& head, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found) {
  const Node* tree = head.kind == Kind::kV2 ? Device::upload<Node>(head.table, head.num_classes) : nullptr;
  post_process(context, HeadSource(head, pred, tree, options), options, found);
}

}  // namespace yf::nms
