// How pybind11 reads the arguments that every kernel takes.
#pragma once

#include "bindings/dlpack.h"
// It configures pybind11, so it comes first.
#include <pybind11/stl.h>

namespace pybind11::detail {

template <>
struct type_caster<yf::Tensor> {
  PYBIND11_TYPE_CASTER(yf::Tensor, const_name("torch.Tensor"));

  bool load(handle tensor, bool) {
    using namespace yf::dlpack;
    if (!PyObject_TypeCheck(tensor.ptr(), torch.tensor_type)) return false;
    View view;
    if (torch.functions->view_from_python(tensor.ptr(), &view)) throw error_already_set();
    if (!to_tensor(view, value)) return false;
    if (!has_memory(value)) throw value_error("a tensor has no memory behind it");
    return true;
  }
};

// A thread count, or (device index, stream, arena's address, arena's size, allocate(bytes) -> address).
template <>
struct type_caster<yf::Context> {
  PYBIND11_TYPE_CASTER(yf::Context, const_name("int | tuple"));

  bool load(handle source, bool) {
    if (PyLong_Check(source.ptr())) {
      value.threads = source.cast<int>();
      return true;
    }
    const auto [device, stream, arena, arena_size, allocate] =
        source.cast<std::tuple<int, uintptr_t, uintptr_t, size_t, handle>>();
    value.device = device;
    value.stream = stream;
    value.arena = reinterpret_cast<char*>(arena);
    value.arena_left = arena_size;
    value.allocate_in_python = [callback = allocate](size_t bytes) {
      gil_scoped_acquire gil;
      return reinterpret_cast<void*>(callback(bytes).cast<uintptr_t>());
    };
    return true;
  }
};

}  // namespace pybind11::detail

namespace yf {

using ReleaseGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace yf
