// Passes a yolo_fast.ops.plan.Plan to the kernels. The first use reads it, and leaves the result in its
// `packed` attribute for the next.
#pragma once

#include "bindings/casters.h"
#include "heads/plan.h"

namespace yf {

inline Field to_field(const std::string& name, pybind11::handle value) {
  namespace py = pybind11;
  if (value.is_none()) return {name};
  if (py::isinstance<py::str>(value)) return {name, Field::Type::kText, 0, 0, value.cast<std::string>()};
  if (!py::isinstance<py::sequence>(value)) {
    return {name, Field::Type::kNumber, value.cast<double>(),
            PyIndex_Check(value.ptr()) ? value.cast<int64_t>() : 0};
  }
  Field tuple{name, Field::Type::kTuple};
  for (const py::handle item : value) tuple.items.push_back(to_field(name, item));
  return tuple;
}

// What a binding takes where a kernel takes a `const Plan&`.
struct PlanArgument {
  std::shared_ptr<const Plan> plan;

  operator const Plan&() const { return *plan; }
};

}  // namespace yf

template <>
struct pybind11::detail::type_caster<yf::PlanArgument> {
  PYBIND11_TYPE_CASTER(yf::PlanArgument, const_name("Plan"));

  bool load(handle plan, bool) {
    static const handle name = PyUnicode_InternFromString("packed");
    if (const object packed = plan.attr(name); !packed.is_none()) {
      value = *capsule(packed).get_pointer<yf::PlanArgument>();
      return true;
    }
    const object getter = module_::import("operator").attr("attrgetter");
    value.plan = yf::read_plan(
        yf::Fields([&](const std::string& path) { return yf::to_field(path, getter(path)(plan)); }));
    plan.attr(name) =
        capsule(new yf::PlanArgument(value), [](void* kept) { delete static_cast<yf::PlanArgument*>(kept); });
    return true;
  }
};
