#include "nms_sieve.h"

namespace yf::nms {
namespace {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

constexpr int kLine = 64, kPrefetchBytes = 4096;

template <class V>
YF_INLINE V read(const char* from) {
  V x;
  memcpy(&x, from, sizeof x);
  return x;
}

template <class V, class T>
uint64_t flag_blocks(const char* from, int blocks, T flip, T limit) {
  constexpr int kBytes = Sieve::kBlock * sizeof(T);
  uint64_t flags = 0;
  for (int block = 0; block < blocks; ++block, from += kBytes) {
    for (int at = 0; at < kBytes; at += kLine) __builtin_prefetch(from + at + kPrefetchBytes);
    V top = read<V>(from) ^ flip;
    for (int at = sizeof(V); at < kBytes; at += sizeof(V)) top = max(top, read<V>(from + at) ^ flip);
    flags |= uint64_t{any((Ints)(top > limit) != 0)} << block;
  }
  return flags;
}

template <class V, class T>
void flag_columns(const char* from, int64_t row_bytes, int32_t rows, int blocks, T flip, T limit,
                  uint64_t* flags) {
  constexpr int kRows = 4, kWidth = sizeof(V) / sizeof(T), kPerBlock = Sieve::kBlock / kWidth;
  V tops[Sieve::kTile / kWidth];
  constexpr int kAhead = kPrefetchBytes / 2;
  const int vectors = blocks * kPerBlock, bytes = vectors * sizeof(V);
  for (int i = 0; i < vectors; ++i) tops[i] = limit - V{};
  for (int64_t first = 0; first < rows; first += kRows) {
    const char* row[kRows];
    for (int k = 0; k < kRows; ++k) row[k] = from + min(first + k, int64_t{rows} - 1) * row_bytes;
    for (int i = 0; i < vectors; ++i) {
      V top = tops[i];
      if (i * sizeof(V) % kLine == 0) {
        const int64_t ahead = i * sizeof(V) + kAhead, beyond = ahead < bytes ? 0 : kRows * row_bytes - bytes;
        for (int k = 0; k < kRows; ++k) __builtin_prefetch(row[k] + ahead + beyond);
      }
      for (int k = 0; k < kRows; ++k) top = max(top, read<V>(row[k] + i * sizeof(V)) ^ flip);
      tops[i] = top;
    }
  }
  for (int block = 0; block < blocks; ++block) {
    flags[block] = 0;
    for (int i = 0; i < kPerBlock; ++i) {
      const V above = tops[block * kPerBlock + i] > limit;
      if (!any((Ints)above != 0)) continue;
      for (int k = 0; k < kWidth; ++k) flags[block] |= uint64_t{above[k] != 0} << (i * kWidth + k);
    }
  }
}

const char* bytes_at(Data data, int64_t offset) {
  return static_cast<const char*>(data.address) + offset * item_size(data.type);
}

}  // namespace

Sieve::Sieve(DType type, float bar) : bar_(bar) {
  const bool wide = type == DType::kFloat32;
  int32_t bits = to_bits(bar + 0.0f);
  if (type == DType::kBFloat16) bits >>= 16;
  if (type == DType::kFloat16) bits = static_cast<int16_t>(to_float16(bar + 0.0f));
  flip_ = bits >= 0 ? 0 : wide ? INT32_MAX : INT16_MAX;  // negative floats' bits run backwards
  const float rounded = wide                      ? bar
                        : type == DType::kFloat16 ? from_float16(bits)
                                                  : from_bits(to_bits(bar) & ~0xffff);
  limit_ = (bits ^ flip_) - (rounded > bar);
}

int Sieve::mark(Data data, int64_t offset, int64_t length, Marks* marks) const {
  const int whole = min(length, int64_t{kStretch}) / kBlock;
  const char* from = bytes_at(data, offset);
  const float bar = bar_;
  uint64_t flags = data.type == DType::kFloat32 ? flag_blocks<Ints, int32_t>(from, whole, flip_, limit_)
                                                : flag_blocks<Shorts, int16_t>(from, whole, flip_, limit_);
  int count = 0;
  const auto mark_block = [&](int32_t first, int64_t size) __attribute__((always_inline)) {
    uint64_t bits = 0;
    for (int i = 0; i < size; i += kLanes) {
      const Mask inside = first_lanes(size - i);
      bits |= uint64_t{lane_bits(inside & (load(data, offset + first + i, 1, inside) > bar))} << i;
    }
    marks[count] = {bits, first};
    count += bits != 0;
  };
  for (; flags; flags &= flags - 1) mark_block(__builtin_ctzll(flags) * kBlock, kBlock);
  if (length < kStretch) mark_block(whole * kBlock, length % kBlock);
  return count;
}

// Each round takes one bit from every block that has any left, which needs no branch.
int Sieve::list(Data data, int64_t offset, int64_t length, uint16_t* places) const {
  Marks marks[kStretch / kBlock];
  int count = 0;
  for (int blocks = mark(data, offset, length, marks), left; blocks > 0; blocks = left) {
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

void Sieve::flag_columns(Data data, int64_t offset, int64_t row_stride, int32_t rows, int blocks,
                         uint64_t* flags) const {
  const auto flag = [&](auto vector, auto item) {
    nms::flag_columns<decltype(vector), decltype(item)>(bytes_at(data, offset), row_stride * sizeof item,
                                                        rows, blocks, flip_, limit_, flags);
  };
  data.type == DType::kFloat32 ? flag(Ints{}, int32_t{}) : flag(Shorts{}, int16_t{});
}

}  // namespace yf::nms
