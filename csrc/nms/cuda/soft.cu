// Soft-NMS on every multiprocessor, with the results of the sequential algorithm.
//
// A box's final score depends only on the neighbours that are emitted before it. So each box keeps an upper
// bound on that score, and a warp that visits it lowers the bound by the decays of its emitted neighbours,
// best first. If the bound then beats those of all other neighbours, none of them can come first: it is
// exact, and the box is emitted. Whatever a visit reads stays true, so visits need no order, lock or barrier,
// and their timing changes no result. Emitted scores never rise, so a sort at the end gives the sequential
// order.
#include <numeric>

#include "nms/cuda/soft_tree.h"

namespace yf::nms {
namespace {

constexpr int kUnordered = 4 * kLanes;  // so few boxes are searched sooner than ordered
constexpr int kResident = 6;            // blocks on a multiprocessor

constexpr int kPatience = 32;  // polls, for each visit to a box of another warp

// A Key with the index doubled, and 1 added once the box is emitted. A box's state only ever rises.
using State = long long;

YF_INLINE State state_of(float score, int32_t index) { return make_key(score, index) + index; }
YF_INLINE int32_t index_of(State state) { return static_cast<uint32_t>(state) / 2; }
YF_INLINE bool is_emitted(State state) { return state & 1; }
YF_INLINE bool is_open(State state) {
  return !is_emitted(state) && state < state_of(kNaN, 0);
}  // nor dropped

// A box's score after its first few decays, which are known to be the first, so no visit need repeat them.
struct alignas(8) Progress {
  float score;
  int32_t last;  // the slot of the last of those neighbours, or -1
};

// A word that other warps write meanwhile.
template <class T>
YF_INLINE T load_shared_word(const T* at) {
  return bit_cast<T>(+*reinterpret_cast<const volatile uint64_t*>(at));
}

// The best emitted neighbours of a box, in order, one per lane.
struct Predecessors {
  State state = kHighestKey, best_left_out = kHighestKey;
  float factor = 1;
  int32_t slot = -1;

  YF_INLINE void insert(State new_state, float new_factor, int32_t new_slot) {
    const int from = max(lane_index() - 1, 0);
    const State state_before = permute_lanes(state, from);
    const float factor_before = permute_lanes(factor, from);
    const int32_t slot_before = permute_lanes(slot, from);
    if (lane_index() == kLanes - 1) best_left_out = min(best_left_out, max(state, new_state));
    if (state < new_state) return;
    const bool moves = !is_leader() && state_before > new_state;
    state = moves ? state_before : new_state;
    factor = moves ? factor_before : new_factor;
    slot = moves ? slot_before : new_slot;
  }
};

// An open neighbour with a better bound, as it was seen. Until that changes, a box cannot be emitted.
struct Rival {
  State state = kHighestKey;
  int32_t slot = -1;  // if there is none
};

struct SoftList {
  SoftRule rule;
  SoftTree tree;
  State* states;  // by slot
  Progress* progress;
  float* emitted;  // by index: the final score, or NaN

  YF_INLINE State state_in(int32_t slot) const { return permute_lanes(load_shared_word(states + slot), 0); }

  // The lanes that are `open` and whose rival has changed, or that have none. After so many polls it gives 0.
  YF_INLINE uint32_t wait_for_change(const Rival& rival, bool open, int32_t polls) const {
    const State* watched = states + max(rival.slot, 0);
    uint32_t woken;
    YF_NO_UNROLL
    while (!(woken = lane_bits(open && load_shared_word(watched) != rival.state)) && --polls > 0) {
#ifdef __CUDA_ARCH__
      __nanosleep(100);
#endif
    }
    return woken;
  }

  // The whole warp calls it. Gives the best rival, unless the box is done or can get further.
  YF_INLINE Rival visit(int32_t slot) const {
    const State seen = load_shared_word(states + slot);
    const Progress loaded = load_shared_word(progress + slot);
    const Candidate<SoftRule> own = tree[slot];
    const State before = permute_lanes(seen, 0);
    if (!is_open(before)) return {};
    Progress done{at_lane(loaded.score, 0), at_lane(loaded.last, 0)};
    const int32_t index = index_of(before), was_last = done.last;
    const State applied = done.last < 0 ? State{kLowestKey} : state_in(done.last);
    if (done.last >= 0 && !is_emitted(applied)) return {};  // that news has yet to arrive here

    Predecessors best;
    Rival rival;  // the best that this lane has seen
    tree.search(SoftTree::node_of(rule, own), [&](int32_t first) {
      const int32_t other = first + min(lane_index(), tree.count - 1 - first);
      const State state = load_shared_word(states + other);
      const Candidate<SoftRule> box = tree[other];
      const float factor = rule.decay(box.shape, own.shape);
      const bool counts =
          (other == first + lane_index()) & (other != slot) & (box.group == own.group) & (factor != 1);
      if (counts && is_open(state) && state < rival.state) rival = {state, other};
      for (const int lane : SetLanes(counts && is_emitted(state) && state > applied))
        best.insert(permute_lanes(state, lane), at_lane(factor, lane), first + lane);
    });

    float score = done.score;
    for (const int lane : SetLanes(best.slot >= 0)) {
      const State state = permute_lanes(best.state, lane);
      if (state > state_of(score, index)) break;  // this box is emitted first, as another warp has found
      score *= at_lane(best.factor, lane);
      if (!any(rival.state < state)) done = {score, at_lane(best.slot, lane)};
    }
    const State bound = state_of(rule.stays(score) ? score : kNaN, index);
    const bool is_beaten = any(rival.state < bound);
    const State after = bound + (is_open(bound) && !is_beaten && !any(best.best_left_out < bound));
    if (is_leader()) {
      if (done.last != was_last)
        *reinterpret_cast<volatile uint64_t*>(progress + slot) = bit_cast<uint64_t>(done);
      if (is_emitted(after)) {
        if (atomicMax(states + slot, after) < after) emitted[index] = score;
      } else if (after > before) {
        atomicMax(states + slot, after);
      }
    }
    if (!is_open(after) || !is_beaten) return {};
    const auto rank = static_cast<int32_t>(rival.state >> 32), best_rank = min_lanes(rank);
    const int lane = lowest_bit(lane_bits((rank == best_rank) & (rival.state < bound)));
    return {permute_lanes(rival.state, lane), at_lane(rival.slot, lane)};
  }
};

__global__ void __launch_bounds__(SoftTree::kBranchSlots)
    lay_out(const __grid_constant__ ListReader<SoftRule> input, const Key* order,
            const __grid_constant__ SoftList list) {
  const int64_t place = int64_t{blockIdx.x} * SoftTree::kBranchSlots + threadIdx.x;
  const int32_t slot = min(place, int64_t{list.tree.count - 1}), index = order ? id_of(order[slot]) : slot;
  if (place == slot) {
    const float score = score_of(read_key(input.scores, index));
    list.states[slot] = state_of(list.rule.stays(score) ? score : kNaN, index);
    list.progress[slot] = {score, -1};
    list.emitted[index] = kNaN;
  }
  list.tree.fill(list.rule, input.read(index));
}

// Each warp has a share of the boxes, one per lane, and visits one whenever its rival has changed. It must
// not count on other warps, which may not have started: when it has waited long it visits the rivals itself,
// and follows them further each time.
__global__ void __launch_bounds__(kBlockThreads, kResident)
    decay_scores(const __grid_constant__ SoftList list, uint64_t step) {
  const uint32_t place = blockIdx.x * step % gridDim.x;
  const uint32_t warps = gridDim.x * kBlockWarps, first = place * kBlockWarps + team_index();
  const uint32_t slot = first + lane_index() * warps;
  bool open = slot < static_cast<uint32_t>(list.tree.count);
  Rival rival;
  for (int32_t reach = 1; any(open);) {
    const uint32_t woken = list.wait_for_change(rival, open, min(reach, 1 << 20) * kPatience);
    for (uint32_t left = woken; left; left &= left - 1) {
      const Rival found = list.visit(first + lowest_bit(left) * warps);
      if (lane_index() == lowest_bit(left)) {
        rival = found;
        open = found.slot >= 0 || is_open(load_shared_word(list.states + slot));
      }
    }
    int32_t next = woken ? -1 : at_lane(rival.slot, lowest_bit(lane_bits(open)));
    for (int32_t step = 0; step < reach && next >= 0; ++step) next = list.visit(next).slot;
    reach = woken ? 1 : reach + (next >= 0);
  }
}

}  // namespace

int64_t soft_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const SoftOptions& options, const Tensor& keep,
                  const Tensor& kept_scores) {
  const int64_t count = scores.size[0], branches = ceil_div(count, SoftTree::kBranchSlots);
  if (count == 0) return 0;
  Device device(context);
  int64_t* indices = keep.as<int64_t>();  // until the last launch, both results serve as scratch memory
  float* values = kept_scores.as<float>();
  const ListReader<SoftRule> input{boxes, scores, groups.value_or(Tensor{}), SoftRule(options)};
  const Key* order = nullptr;
  if (count > kUnordered) {
    device.teams(
        ceil_div(count, kLanes), 0, YF_TASK(int64_t i) {
          const int64_t index = i * kLanes + lane_index();
          const float rank = spatial_rank(input, min(index, count - 1));
          if (index < count) values[index] = rank;
        });
    order = sort_scores(device, kept_scores, indices);
  }

  const SoftTree tree{static_cast<int32_t>(count), device.scratch<WholeBox>(count),
                      groups ? device.scratch<int64_t>(count) : nullptr,
                      device.scratch<SoftTree::Node>(branches * kLanes),
                      device.scratch<SoftTree::Node>(branches)};
  const SoftList list{input.rule, tree, device.scratch<State>(count), reinterpret_cast<Progress*>(indices),
                      values};
  device.launch(lay_out, branches, SoftTree::kBranchSlots, input, order, list);
  // As many blocks as can run at once, if that leaves each box a lane. If only some of them can, steps of the
  // golden ratio spread those evenly over the slots.
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, context.device));
  const int64_t blocks = clamp(int64_t{multiprocessors} * kResident, ceil_div(count, kBlockThreads),
                               ceil_div(count, kBlockWarps));
  uint64_t step = 0.618 * blocks;
  while (std::gcd(step, blocks) != 1) ++step;
  device.launch(decay_scores, blocks, kBlockThreads, list, step);

  const Key* sorted = sort_scores(device, kept_scores, indices);
  int32_t* total = device.scratch<int32_t>(1);
  device.each(
      count + 1, 0, YF_TASK(int64_t i) {
        const auto is_kept = [=](int64_t k) { return k < 0 || (k < count && sorted[k] < make_key(kNaN, 0)); };
        if (is_kept(i)) indices[i] = id_of(sorted[i]), values[i] = score_of(sorted[i]);
        if (is_kept(i - 1) && !is_kept(i)) *total = i;
      });
  return device.wait_for(total);
}

}  // namespace yf::nms
