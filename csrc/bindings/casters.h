// Reads torch tensors through their Python interface, so that no module links torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "platform/tensor.h"

namespace yf {

// A result that Python has just allocated, dense and of the right type and size. Only its address is read,
// which takes a quarter of the time.
struct Output : Tensor {};

}  // namespace yf

namespace pybind11::detail {

template <>
struct type_caster<yf::Tensor> {
  PYBIND11_TYPE_CASTER(yf::Tensor, const_name("torch.Tensor"));

  bool load(handle tensor, bool) {
    const auto shape = reinterpret_borrow<tuple>(tensor.attr(names().shape));
    const tuple strides = call(tensor, names().stride);
    value.dims = static_cast<int>(strides.size());
    if (value.dims > yf::Tensor::kMaxDims) return false;
    for (int i = 0; i < value.dims; ++i) {
      value.size[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), i));
      value.stride[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), i));
    }
    value.data.address = address_of(tensor);
    // Sizes outlive the memory of a tensor whose storage was freed, as sharded training does.
    if (!value.data.address && value.elements() > 0) throw value_error("a tensor has no memory behind it");
    const object dtype = tensor.attr(names().dtype);
    for (int i = 0; i < kTypes; ++i) {
      value.data.type = std::min(static_cast<yf::DType>(i), yf::DType::kUInt8);  // a bool is a byte
      if (dtype.is(names().types[i])) return true;
    }
    return false;
  }

  static void* address_of(handle tensor) { return PyLong_AsVoidPtr(call(tensor, names().data_ptr).ptr()); }

 private:
  static constexpr int kTypes = 8;

  struct Names {
    handle shape, stride, data_ptr, dtype, types[kTypes];
  };

  static const Names& names() {
    static const Names made = [] {
      const auto torch = module_::import("torch");
      const auto type = [&](const char* name) { return object(torch.attr(name)).release(); };
      return Names{PyUnicode_InternFromString("shape"),
                   PyUnicode_InternFromString("stride"),
                   PyUnicode_InternFromString("data_ptr"),
                   PyUnicode_InternFromString("dtype"),
                   {type("float32"), type("float16"), type("bfloat16"), type("float64"), type("int32"),
                    type("int64"), type("uint8"), type("bool")}};
    }();
    return made;
  }

  static object call(handle self, handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), method.ptr());
    if (!result) throw error_already_set();
    return reinterpret_steal<object>(result);
  }
};

template <>
struct type_caster<yf::Output> {
  PYBIND11_TYPE_CASTER(yf::Output, const_name("torch.Tensor"));

  bool load(handle tensor, bool) {
    value = {};
    value.data.address = type_caster<yf::Tensor>::address_of(tensor);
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
