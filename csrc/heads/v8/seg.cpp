// The loss of the segmentation heads: YOLOv8's terms, the mask term, and YOLO26's semantic term.
#include "heads/v8/seg.h"

#include "assign/mask_rule.h"
#include "heads/v8/foreground.h"
#include "masks/mask_tasks.h"
#include "masks/resize.h"
#include "masks/semantic.h"

namespace yf {

template <class Pass>
void V8Seg::loss(Pass& pass) const {
  Device& device = pass.device;
  const Tensors& pred = pass.pred_tensors;
  const Planes coefficients = Planes::of_points(pred[kCoefficients]),
               prototypes = Planes::of(pred[kPrototypes]);
  const TrueMasks masks = read_masks(device, *this, pass.targets);
  pass.status = masks.objects.status;
  int32_t* memory = pass.saved + 1;
  const Matches matches =
      !Pass::kForward ? Matches::in(memory, *this)
      : assign_by_mask
          ? match_by_masks(device, *this, pass.pred, pass.targets[0], coefficients, prototypes, masks, memory)
                .second
          : match_by_boxes(device, *this, pass.pred, pass.targets[0], memory).second;

  const bool resizes = !prototypes.has_size_of(masks.planes), has_semantic = pred.size() > kSemanticLogits;
  const MaskTerm term{resizes ? resized(device, prototypes, masks.planes) : prototypes, masks.planes,
                      make_packs(device, *this, masks, matches.matched_gt, top_k, coefficients), lambda_mask};
  MaskValues<kMask> values{term, nullptr};
  const int64_t class_planes = has_semantic ? int64_t{batch} * num_classes : 0;
  run_detection_terms(pass, *this, masks.objects, matches, UprightBoxTerm{}, values.tasks() + class_planes);

  Planes of_logits{};
  if constexpr (Pass::kBackward) {
    const Planes of_prototypes = Planes::of(pass.grad_tensors[kPrototypes]);
    const Planes of_resized = resizes
                                  ? Planes::make<float>(device, DType::kFloat32, batch, prototypes.channels,
                                                        masks.planes.height, masks.planes.width)
                                  : of_prototypes;
    float* found = Pass::kForward ? device.scratch<float>(values.tasks()) : nullptr;
    differentiate<kMask>(pass, term, Planes::of_points(pass.grad_tensors[kCoefficients]), of_resized, found);
    values.found = found;
    if (resizes) resize_backward(device, of_resized, of_prototypes);
    if (has_semantic) of_logits = Planes::of(pass.grad_tensors[kSemanticLogits]);
  }
  if constexpr (Pass::kForward)
    pass.run(values.tasks(), Pass::kBackward ? 1 : term.cost(values.tasks()), values);
  if (!has_semantic) return;

  const Semantic semantic =
      read_semantic(device, masks, Planes::of(pred[kSemanticLogits]), Pass::kBackward ? &of_logits : nullptr,
                    Pass::kForward, lambda_semantic, term.packs.matched);
  if constexpr (Pass::kForward) pass.run(class_planes, 50, SemanticValues<kSemantic>{semantic});
  if constexpr (Pass::kBackward) {
    pass.run_without_sums(class_planes * semantic.pieces.count, 20 + semantic.pieces.pixels_each(),
                          SemanticGrads<kSemantic>{semantic, of_logits});
  }
}

YF_DEFINE_PASSES(V8Seg);

const int32_t* V8Seg::assign(Device& device, const Tensors& pred, const Tensors& targets,
                             AssignResults results) const {
  if (!assign_by_mask) return V8::assign(device, pred, targets, results);
  const Views views = view(pred);
  return export_matches(device, *this, views, results, [&](int32_t* memory) {
    return match_by_masks(device, *this, views, targets[0], Planes::of_points(pred[kCoefficients]),
                          Planes::of(pred[kPrototypes]), read_masks(device, *this, targets), memory);
  });
}

}  // namespace yf
