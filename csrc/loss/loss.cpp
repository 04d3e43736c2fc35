#include "loss/passes.h"

namespace yf {
namespace {

template <class T>
T* address(const MaybeTensor& tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

template <class P>
void run_head(P& pass) {
  switch (pass.head.kind) {
    case Kind::kV1:
      return v1_loss(pass);
    case Kind::kV2:
    case Kind::kV3:
      return anchored_loss(pass);
    case Kind::kV5:
      return v5_loss(pass);
    case Kind::kV8:
      return v8_loss(pass);
    case Kind::kX:
      return yolox_loss(pass);
  }
}

size_t bytes_of(const Tensor& dense) { return dense.elements() * item_size(dense.data.type); }

bool has_bad_row(const int32_t* status) { return status && Device::peek(status + kBadRow); }

}  // namespace

bool loss_forward(const Context& context, const Head& head, const Tensors& pred, const Tensors& targets,
                  const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                  const MaybeTensor& dropped, const MaybeTensor& saved) {
  Device device(context);
  Forward pass{
      {device, head, view_prediction(head, pred), targets, address<int64_t>(seen), address<int32_t>(saved)}};
  run_head(pass);

  float *loss_out = loss.as<float>(), *terms_out = address<float>(terms);
  int64_t* dropped_out = address<int64_t>(dropped);
  int32_t* divisor_out = pass.divides() ? pass.saved : nullptr;
  const int32_t* status = pass.status;
  const double scale = head.scale;
  device.total<kSums>(
      pass.parts, pass.tasks, YF_TASK(const double* totals) {
        const float divisor = max(static_cast<float>(totals[kShare]), 1.0f);
        const double factor = status && status[kBadRow] ? kNaN : scale / divisor;
        double sum = 0;
        for (int term = 0; term < kShare; ++term) {
          sum += totals[term] * factor;
          if (terms_out) terms_out[term] = static_cast<float>(totals[term] * factor);
        }
        *loss_out = static_cast<float>(sum);
        if (dropped_out) *dropped_out = status ? status[kDropped] : 0;
        if (divisor_out) *divisor_out = to_bits(divisor);
      });
  return has_bad_row(status);
}

void loss_backward(const Context& context, const Head& head, const Tensors& pred, const Tensors& targets,
                   const MaybeTensor& seen, const MaybeTensor& saved, const MaybeTensor& grad_loss,
                   const MaybeTensor& grad_terms, const Tensors& grads) {
  Device device(context);
  for (const Tensor& grad : grads) device.prepare(grad.data.address, bytes_of(grad));
  const Views grad_views = view_prediction(head, grads);
  const Upstream upstream{address<float>(grad_loss), address<float>(grad_terms),
                          grad_terms ? grad_terms->stride[0] : 0};
  Backward pass{
      {device, head, view_prediction(head, pred), targets, address<int64_t>(seen), address<int32_t>(saved)},
      &grad_views,
      upstream};
  run_head(pass);
}

bool encode(const Context& context, const Head& head, const Tensor& rows, const Tensors& encoded) {
  Device device(context);
  for (const Tensor& tensor : encoded) device.prepare(tensor.data.address, bytes_of(tensor));
  for (const Tensor& tensor : encoded) device.fill(tensor.data.address, 0, bytes_of(tensor));
  const auto write = head.kind == Kind::kV1 ? v1_encode : anchored_encode;
  const int32_t* status = write(device, head, rows, view_encoding(head, encoded));

  constexpr int64_t kSpoilers = 128;
  for (const Tensor& tensor : encoded) {
    float* values = tensor.as<float>();
    const int64_t count = tensor.elements();
    device.each(
        kSpoilers, 1, YF_TASK(int64_t first) {
          if (!status[kBadRow]) return;
          for (int64_t i = first; i < count; i += kSpoilers) values[i] = kNaN;
        });
  }
  return has_bad_row(status);
}

}  // namespace yf
