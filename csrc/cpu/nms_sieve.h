// The pass that reads all of the input. It compares floats by their bits, so the 16-bit types need no
// conversion, and it may flag too much (NaN does), since whatever it flags is looked at again.
#pragma once

#include "team.h"

namespace yf::nms {

class Sieve {
 public:
  static constexpr int kBlock = 64;   // elements
  static constexpr int kTile = 2048;  // columns

  Sieve(DType type, float bar);

  // Bit i says that block i of the `blocks` (at most 64) at `offset` may hold a value above the bar.
  uint64_t flag_blocks(Data data, int64_t offset, int blocks) const;

  // Bit i of flags[k] says that column k * kBlock + i may hold a value above the bar in one of `rows`.
  void flag_columns(Data data, int64_t offset, int64_t row_stride, int32_t rows, int blocks,
                    uint64_t* flags) const;

 private:
  // A value is above the bar only if (bits ^ flip) > limit, as signed integers.
  int32_t flip_, limit_;
};

}  // namespace yf::nms
