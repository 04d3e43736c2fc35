// What every head's loss shares: setting up a pass, and turning the forward pass's sums into the results.
#include "heads/registry.h"
#include "loss/passes.h"

namespace yf {
namespace {

template <class T>
T* address(const MaybeTensor& tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

bool has_bad_row(const int32_t* status) { return status && Device::peek(status + kBadRow); }

template <class AHead>
Call call_of(Device& device, const Plan& plan, const AHead& head, const Tensors& pred, const Tensors& targets,
             const MaybeTensor& seen, const MaybeTensor& saved) {
  return {device,
          pred,
          head.view(pred),
          targets,
          plan.encoded,
          plan.scale,
          address<int64_t>(seen),
          address<int32_t>(saved),
          AHead::kNormalized};
}

// Whether the gradient's zeros are best written past the cache.
bool streams(const Plan& plan, const Head& head, const Tensors& targets, const Tensors& grads) {
  constexpr int64_t kBoxesPerRow = 256;
  int64_t bytes = 0;
  for (const Tensor& grad : grads) bytes += grad.bytes();
  return bytes >= kStreamedBytes &&
         (plan.encoded || targets[0].size[0] * kBoxesPerRow <= int64_t{head.batch} * head.boxes);
}

struct Results {
  float *loss, *terms;
  int64_t term_count;
  int64_t* dropped;

  Results(const Tensor& loss, const MaybeTensor& terms, const MaybeTensor& dropped)
      : loss(loss.as<float>()),
        terms(address<float>(terms)),
        term_count(terms ? terms->size[0] : 0),
        dropped(address<int64_t>(dropped)) {}
};

template <int kTerms>
void finish(const Forward<kTerms>& pass, const Results& results) {
  int32_t* normalizer_out = pass.normalized ? pass.saved : nullptr;
  const int32_t* status = pass.status;
  const double scale = pass.scale;
  const int32_t divided = pass.normalized_terms;
  pass.device.template total<kTerms + 1>(
      pass.parts, pass.part_count, YF_TASK(const double* totals) {
        const float normalizer = normalizer_of(totals[kTerms]);
        const int32_t is_bad = status ? status[kBadRow] : 0, dropped = status ? status[kDropped] : 0;
        const double plain = is_bad ? kNaN : scale, common = plain / normalizer;
        double sum = 0;
        for (int term = 0; term < kTerms; ++term) {
          const double factor = term < divided ? common : plain;
          sum += totals[term] * factor;
          if (term < results.term_count) results.terms[term] = static_cast<float>(totals[term] * factor);
        }
        *results.loss = static_cast<float>(sum);
        if (results.dropped) *results.dropped = dropped;
        if (normalizer_out) *normalizer_out = to_bits(normalizer);
      });
}

// A GPU cannot raise for a bad row, so its results become NaN.
void spoil_if_bad(Device& device, const int32_t* status, const Tensor& dense) {
  constexpr int64_t kTasks = 128;
  float* values = dense.as<float>();
  const int64_t count = dense.elements();
  device.each(
      kTasks, 1, YF_TASK(int64_t first) {
        if (!status[kBadRow]) return;
        for (int64_t i = first; i < count; i += kTasks) values[i] = kNaN;
      });
}

}  // namespace

bool loss_forward(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                  const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                  const MaybeTensor& dropped, const MaybeTensor& saved) {
  Device device(context);
  const Results results(loss, terms, dropped);
  const auto run = [&](const auto& head) {
    Forward<std::decay_t<decltype(head)>::kTerms> pass{
        call_of(device, plan, head, pred, targets, seen, saved)};
    head.loss(pass);
    finish(pass, results);
    return pass.status;
  };
  return has_bad_row(std::visit(run, plan.head));
}

void loss_backward(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                   const MaybeTensor& seen, const MaybeTensor& saved, const MaybeTensor& grad_loss,
                   const MaybeTensor& grad_terms, const Tensors& grads) {
  Device device(context);
  for (const Tensor& grad : grads) device.prepare(grad.data.address, grad.bytes());
  const Upstream upstream{address<float>(grad_loss), address<float>(grad_terms),
                          grad_terms ? grad_terms->size[0] : 0, grad_terms ? grad_terms->stride[0] : 0};
  const auto run = [&](const auto& head) {
    const Views views = head.view(grads);
    Backward<std::decay_t<decltype(head)>::kTerms> pass{
        call_of(device, plan, head, pred, targets, seen, saved), &views, grads, upstream,
        streams(plan, head, targets, grads)};
    head.loss(pass);
  };
  std::visit(run, plan.head);
}

bool loss_fused(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                const MaybeTensor& dropped, const MaybeTensor& saved, float grad_loss,
                const std::vector<float>& grad_terms, const Tensors& grads) {
  Device device(context);
  for (const Tensor& grad : grads) device.prepare(grad.data.address, grad.bytes());
  const Upstream upstream{&grad_loss, grad_terms.data(), static_cast<int64_t>(grad_terms.size()), 1};
  const auto run = [&](const auto& head) -> const int32_t* {
    if constexpr (Device::kCanPeek) {
      const Views views = head.view(grads);
      Fused<std::decay_t<decltype(head)>::kTerms> pass{
          {call_of(device, plan, head, pred, targets, seen, saved)},
          &views,
          grads,
          upstream,
          streams(plan, head, targets, grads)};
      head.loss(pass);
      finish(pass, {loss, terms, dropped});
      return pass.status;
    } else {
      throw std::logic_error("a GPU has no fused pass");
    }
  };
  return has_bad_row(std::visit(run, plan.head));
}

bool encode(const Context& context, const Plan& plan, const Tensor& rows, const Tensors& encoded) {
  Device device(context);
  for (const Tensor& tensor : encoded) device.prepare(tensor.data.address, tensor.bytes());
  for (const Tensor& tensor : encoded) device.fill(tensor.data.address, 0, tensor.bytes());
  const int32_t* status =
      std::visit([&](const auto& head) { return head.encode(device, rows, encoded); }, plan.head);
  for (const Tensor& tensor : encoded) spoil_if_bad(device, status, tensor);
  return has_bad_row(status);
}

bool assign(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
            const Tensor& matches, const Tensor& weights) {
  Device device(context);
  const AssignResults results{matches.as<int64_t>(), weights.as<float>()};
  const int32_t* status =
      std::visit([&](const auto& head) { return head.assign(device, pred, targets, results); }, plan.head);
  spoil_if_bad(device, status, weights);
  return has_bad_row(status);
}

}  // namespace yf
