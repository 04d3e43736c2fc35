// Soft-NMS, in one kernel and a sort. Taking one box per step would be n steps of a whole block, so a round
// takes many: among the best kTile boxes left, one that no better box decays already has its final score. All
// of those are emitted, and each other box is decayed by the ones that it meets. Emitted scores never rise,
// so sorting them at the end gives the order of the sequential algorithm.
#include "nms/cuda/tile.h"

namespace yf::nms {
namespace {

struct SoftList {
  ListReader<SoftRule> input;
  Key* remaining;  // by index. A box that was emitted or dropped has a NaN score here
  float* emitted;  // by index, or NaN
  int32_t* total;
};

__global__ void __launch_bounds__(kTile, 1) decay_in_rounds(const __grid_constant__ SoftList list) {
  __shared__ union {
    BlockSort sorter;
    TileIndex<SoftRule>::Shared index;
  } shared;
  __shared__ uint32_t is_final[kTileWords];
  const SoftRule& rule = list.input.rule;
  const uint32_t count = list.input.scores.size[0];
  const Key first_gone = make_key(kNaN, 0);
  const auto set_score = [&](int32_t i, float score) {
    list.remaining[i] = make_key(rule.stays(score) ? score : kNaN, i);
  };
  for (uint32_t i = threadIdx.x; i < count; i += kTile) {
    set_score(i, score_of(read_key(list.input.scores, i)));
    list.emitted[i] = kNaN;
  }

  int32_t total = 0;
  for (;;) {
    const auto best = shared.sorter.select(list.remaining, count, kLowestKey, kTile);
    const int size = count_below(best.keys, min(best.size, +kTile), kTile, first_gone);
    if (size == 0) break;
    bool emits = static_cast<int>(threadIdx.x) < size;
    const Key key = best.keys[emits ? threadIdx.x : 0];
    const Candidate<SoftRule> own = list.input.read(id_of(key));
    const TileIndex<SoftRule> tile(shared.index, rule, size, own);
    if (emits) {
      const auto earlier = [](int word) { return word == team_index() ? earlier_lanes() : kAllLanes; };
      tile.search(own, 0, team_index() + 1, 1, earlier,
                  [&](int i) { return emits = !suppresses(rule, tile[i], own); });
    }
    if (emits) list.emitted[id_of(key)] = score_of(key), set_score(id_of(key), kNaN);
    const uint32_t bits = lane_bits(emits);
    if (is_leader()) is_final[team_index()] = bits;
    __syncthreads();

    for (int word = 0; word < kTileWords; ++word) total += count_bits(is_final[word]);
    for (uint32_t i = threadIdx.x; i < count; i += kTile) {
      const Key before = list.remaining[i];
      if (before >= first_gone) continue;
      const Candidate<SoftRule> other = list.input.read(i);
      float score = score_of(before);
      const auto finals = [&](int word) { return is_final[word]; };
      tile.search(other, 0, tile.words(), 1, finals, [&](int k) {
        return tile[k].group != other.group || rule.stays(score *= rule.decay(tile[k].shape, other.shape));
      });
      set_score(i, score);
    }
  }
  if (threadIdx.x == 0) *list.total = total;
}

}  // namespace

int64_t soft_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const SoftOptions& options, const Tensor& keep,
                  const Tensor& kept_scores) {
  const int64_t count = scores.size[0];
  if (count == 0) return 0;
  Device device(context);
  int64_t* indices = keep.as<int64_t>();  // until the last launch, both results serve as scratch memory
  float* values = kept_scores.as<float>();
  const SoftList list{{boxes, scores, groups.value_or(Tensor{}), SoftRule(options)},
                      indices,
                      values,
                      device.scratch<int32_t>(1)};
  device.launch(decay_in_rounds, 1, kTile, list);
  const Key* sorted = sort_scores(device, kept_scores, indices);
  device.each(
      count, 0, YF_TASK(int64_t i) { indices[i] = id_of(sorted[i]), values[i] = score_of(sorted[i]); });
  return device.wait_for(list.total);
}

}  // namespace yf::nms
