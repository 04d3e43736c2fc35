// The loss of YOLOv8, 11 and 26: task-aligned assignment, one streaming pass that treats every score as
// background, and one over the matched points for their class, CIoU and DFL or L1. The tensors of boxes by
// points and the dense class targets, which are most of the time and memory in PyTorch, never exist.
#include "heads/v8/foreground.h"

namespace yf {

std::pair<Objects, Matches> match_by_boxes(Device& device, const V8& head, const Views& pred,
                                           const Tensor& rows, int32_t* memory) {
  return assign_task_aligned(device, head, pred, rows, memory,
                             [&](const Objects& objects, const Groups& groups) {
                               return decoded(device, BoxRule{head, pred, objects, {}}, groups);
                             });
}

template <class Pass>
void V8::loss(Pass& pass) const {
  const auto [objects, matches] = matches_of(pass, *this, [&](int32_t* memory) {
    return match_by_boxes(pass.device, *this, pass.pred, pass.targets[0], memory);
  });
  run_detection_terms(pass, *this, objects, matches, UprightBoxTerm{});
}

YF_DEFINE_PASSES(V8);

const int32_t* V8::assign(Device& device, const Tensors& pred, const Tensors& targets,
                          AssignResults results) const {
  const Views views = view(pred);
  return export_matches(device, *this, views, results, [&](int32_t* memory) {
    return match_by_boxes(device, *this, views, targets[0], memory);
  });
}

}  // namespace yf
