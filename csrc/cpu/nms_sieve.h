// The pass that reads all of the input. It compares floats by their bits, so the 16-bit types need no
// conversion, and it may flag too much (NaN does), since whatever it flags is looked at again.
#pragma once

#include "team.h"

namespace yf::nms {

class Sieve {
 public:
  static constexpr int kBlock = 64;  // elements
  static constexpr int kStretch = 64 * kBlock;
  static constexpr int kTile = 2048;  // columns

  // Bit i says that the value at first + i is above the bar.
  struct Marks {
    uint64_t bits;
    int32_t first;
  };

  Sieve(DType type, float bar);

  // Each looks at the first kStretch of `length` consecutive values, and gives how many entries it wrote:
  // the blocks that hold one above the bar, in order; or the places of those values, in no order.
  int mark(Data data, int64_t offset, int64_t length, Marks* marks) const;
  int list(Data data, int64_t offset, int64_t length, uint16_t* places) const;

  // Bit i of flags[k] says that column k * kBlock + i may hold a value above the bar in one of `rows`.
  void flag_columns(Data data, int64_t offset, int64_t row_stride, int32_t rows, int blocks,
                    uint64_t* flags) const;

 private:
  float bar_;
  // A value is above the bar only if (bits ^ flip) > limit, as signed integers.
  int32_t flip_, limit_;
};

}  // namespace yf::nms
