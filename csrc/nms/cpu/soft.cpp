// Soft-NMS. Each step emits the best box left and decays its neighbours, and plain code reads every box twice
// for that. Here a BoundsTree finds the neighbours, and one pass over each of their leaves decays the scores,
// drops those below the threshold and finds the leaf's best. A tournament over the leaves gives the next box.
#include "nms/cpu/indexed_list.h"

namespace yf::nms {
namespace {

// The least of many keys, which change one at a time.
class Tournament {
 public:
  explicit Tournament(int64_t count) : count_(count), keys_(2 * count, kHighestKey) {}

  Key least() const { return keys_[1]; }

  YF_INLINE void set(int64_t i, Key key) {
    for (i += count_; i > 0 && keys_[i] != key; i /= 2) {
      keys_[i] = key;
      key = min(key, keys_[i ^ 1]);
    }
  }

 private:
  int64_t count_;
  std::vector<Key> keys_;  // node i has the children 2i and 2i + 1
};

struct Scores {
  Floats values;
  Ints indices;
};

}  // namespace

int64_t soft_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const SoftOptions& options, const Tensor& keep,
                  const Tensor& kept_scores) {
  const int32_t count = scores.size[0];
  if (count == 0) return 0;
  Device device(context);
  const SoftRule rule(options);
  IndexedList list(device, boxes, groups, rule);
  BoundsTree& tree = list.tree;
  std::vector<Scores> leaves(tree.leaves());
  std::vector<int32_t> slots(count);
  for (int32_t slot = 0; slot < count; ++slot) {
    const int32_t index = tree.box_in(slot);
    slots[index] = slot;
    set_lane(leaves[slot / kLanes].values, slot % kLanes, get(scores.data, index * scores.stride[0]));
    set_lane(leaves[slot / kLanes].indices, slot % kLanes, index);
  }

  Tournament best(tree.leaves());
  const auto rescore = [&](int32_t leaf) {
    const auto& [values, indices] = leaves[leaf];
    tree.remove(leaf, ~lane_bits(rule.stays(values)));
    const Floats present = select(lanes_of(tree.present(leaf)), values, -1.0f);
    const float top = max_lanes(present);
    best.set(leaf,
             top < 0 ? kHighestKey : make_key(top, min_lanes(select(present == top, indices, INT32_MAX))));
  };
  for (int32_t leaf = 0; leaf < tree.leaves(); ++leaf) rescore(leaf);

  int64_t total = 0;
  for (Key key; (key = best.least()) != kHighestKey; ++total) {
    keep.as<int64_t>()[total] = id_of(key);
    kept_scores.as<float>()[total] = score_of(key);
    const uint32_t slot = slots[id_of(key)];
    tree.remove(slot / kLanes, 1u << slot % kLanes);
    const auto emitted = list.in_every_lane(slot);
    tree.search(slot, [&](uint32_t leaf, uint32_t lanes) {
      const Floats factors = rule.decay(emitted, list.leaf(leaf));
      const Mask decays = lanes_of(lanes) & (factors != 1.0f);
      if (!any(decays)) return;
      leaves[leaf].values *= select(decays, factors, 1.0f);
      if (leaf != slot / kLanes) rescore(leaf);
    });
    rescore(slot / kLanes);
  }
  return total;
}

}  // namespace yf::nms
