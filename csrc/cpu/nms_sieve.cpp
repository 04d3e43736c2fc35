#include "nms_sieve.h"

namespace yf::nms {
namespace {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

constexpr int kLine = 64, kPrefetchBytes = 2048;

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
  const int vectors = blocks * kPerBlock;
  for (int i = 0; i < vectors; ++i) tops[i] = limit - V{};
  for (int64_t first = 0; first < rows; first += kRows) {
    const char* row[kRows];
    for (int k = 0; k < kRows; ++k) row[k] = from + min(first + k, int64_t{rows} - 1) * row_bytes;
    for (int i = 0; i < vectors; ++i) {
      V top = tops[i];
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

Sieve::Sieve(DType type, float bar) {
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

uint64_t Sieve::flag_blocks(Data data, int64_t offset, int blocks) const {
  const auto flag = [&](auto vector, auto item) {
    return nms::flag_blocks<decltype(vector), decltype(item)>(bytes_at(data, offset), blocks, flip_, limit_);
  };
  return data.type == DType::kFloat32 ? flag(Ints{}, int32_t{}) : flag(Shorts{}, int16_t{});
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
