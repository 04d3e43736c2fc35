#pragma once

#include "bindings/plan.h"
#include "loss/loss.h"

namespace yf {

template <class Result, class... Rest>
void bind_with_plan(pybind11::module_& module, const char* name,
                    Result (*kernel)(const Context&, const Plan&, Rest...)) {
  module.def(
      name,
      [kernel](const Context& context, const PlanArgument& plan, Rest... rest) {
        return kernel(context, plan, rest...);
      },
      ReleaseGil());
}

inline void bind_loss(pybind11::module_& module) {
  bind_with_plan(module, "loss_forward", &loss_forward);
  bind_with_plan(module, "loss_backward", &loss_backward);
  bind_with_plan(module, "loss_fused", &loss_fused);
  bind_with_plan(module, "encode", &encode);
  bind_with_plan(module, "assign", &assign);
}

}  // namespace yf
