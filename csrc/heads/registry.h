// The heads that have kernels. This is the only place that asks which head a call has.
#pragma once

#include <variant>

#include "heads/darknet/head.h"
#include "heads/v1/head.h"
#include "heads/v5/head.h"
#include "heads/v8/head.h"
#include "heads/v8/obb.h"
#include "heads/v8/pose.h"
#include "heads/v8/seg.h"
#include "heads/yolox/head.h"

namespace yf {

using AnyHead = std::variant<V1, V2, V3, V5, V8, V8Obb, V8Pose, V8Seg, Yolox>;

struct Plan {
  AnyHead head;
  double scale;  // what the reduction multiplies the loss by
  bool encoded;  // whether the targets are an encoding rather than rows
};

// std::visit for kernels, which can neither throw nor afford a call through a table.
template <size_t kIndex = 0, class Visit>
YF_INLINE auto visit_in_kernel(const AnyHead& head, Visit visit) {
  if constexpr (kIndex + 1 < std::variant_size_v<AnyHead>) {
    if (head.index() != kIndex) return visit_in_kernel<kIndex + 1>(head, visit);
  }
  if (head.index() != kIndex) __builtin_unreachable();
  return visit(*std::get_if<kIndex>(&head));
}

}  // namespace yf
