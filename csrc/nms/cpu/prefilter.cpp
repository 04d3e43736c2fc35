#include "nms/cpu/prefilter.h"

#include "nms/cpu/boxes.h"

namespace yf::nms {
namespace {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

constexpr int kLine = 64, kPrefetchBytes = 4096;

}  // namespace

template <class V, class T>
YF_INLINE uint64_t Prefilter::flag_blocks(const Run& run, int blocks) const {
  constexpr int kBytes = kBlock * sizeof(T);
  const T flip = flip_, limit = limit_;
  const char* from = static_cast<const char*>(run.data.address) + run.offset * sizeof(T);
  const int64_t last_before_gap = (run.length * int64_t{sizeof(T)} - kPrefetchBytes) / kBytes;
  const uintptr_t gap = run.gap * sizeof(T);
  // A flag is set in a lane that has a value above the limit. Taking it out of the vector for each block
  // would hold up the loads.
  constexpr int kBits = 8 * sizeof(T);
  uint64_t flags = 0;
  for (int first = 0; first < blocks; first += kBits) {
    V set{};
    Words bit = (Words)(set + 1);
    for (int block = first; block < min(first + kBits, blocks); ++block, from += kBytes, bit += bit) {
      const uintptr_t ahead =
          reinterpret_cast<uintptr_t>(from) + kPrefetchBytes + (block > last_before_gap ? gap : 0);
      for (int at = 0; at < kBytes; at += kLine)
        __builtin_prefetch(reinterpret_cast<const char*>(ahead + at));
      V top = read_vector<V>(from) ^ flip;
      for (int at = sizeof(V); at < kBytes; at += sizeof(V)) top = max(top, read_vector<V>(from + at) ^ flip);
      set = select(top > limit, set | (V)bit, set);
    }
    uint32_t bits = fold_lanes((Ints)set, [](Ints a, Ints b) { return a | b; });
    if (kBits == 16) bits = (bits | bits >> 16) & 0xffff;
    flags |= uint64_t{bits} << first;
  }
  return flags;
}

Prefilter::Prefilter(DType type, float threshold) : threshold_(threshold) {
  const bool wide = type == DType::kFloat32;
  int32_t bits = to_bits(threshold + 0.0f);
  if (type == DType::kBFloat16) bits >>= 16;
  if (type == DType::kFloat16) bits = static_cast<int16_t>(to_float16(threshold + 0.0f));
  flip_ = bits >= 0 ? 0 : wide ? INT32_MAX : INT16_MAX;  // negative floats' bits run backwards
  const float rounded = wide                      ? threshold
                        : type == DType::kFloat16 ? from_float16(bits)
                                                  : from_bits(to_bits(threshold) & ~0xffff);
  limit_ = (bits ^ flip_) - (rounded > threshold);
}

int Prefilter::mark(const Run& run, Marks* marks) const {
  const Data data = run.data;
  const int64_t offset = run.offset, length = run.length;
  const int whole = min(length, int64_t{kStretch}) / kBlock;
  const float threshold = threshold_;
  uint64_t flags = data.type == DType::kFloat32 ? flag_blocks<Ints, int32_t>(run, whole)
                                                : flag_blocks<Shorts, int16_t>(run, whole);
  int count = 0;
  const auto mark_block = [&](int32_t first, int64_t size) __attribute__((always_inline)) {
    uint64_t bits = 0;
    for (int i = 0; i < size; i += kLanes) {
      const Mask inside = first_lanes(size - i);
      bits |= uint64_t{lane_bits(inside & (load(data, offset + first + i, 1, inside) > threshold))} << i;
    }
    marks[count] = {bits, first};
    count += bits != 0;
  };
  for (; flags; flags &= flags - 1) mark_block(__builtin_ctzll(flags) * kBlock, kBlock);
  if (length < kStretch) mark_block(whole * kBlock, length % kBlock);
  return count;
}

// Each round takes one bit from every block that has any left, which needs no branch.
int Prefilter::list(const Run& run, uint16_t* places) const {
  Marks marks[kStretch / kBlock];
  int count = 0;
  for (int blocks = mark(run, marks), left; blocks > 0; blocks = left) {
    left = 0;
    for (int i = 0; i < blocks; ++i) {
      const auto [bits, first] = marks[i];
      places[count++] = first + __builtin_ctzll(bits);
      marks[left] = {bits & (bits - 1), first};
      left += (bits & (bits - 1)) != 0;
    }
  }
  return count;
}

}  // namespace yf::nms
