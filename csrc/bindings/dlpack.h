// Reads and makes torch tensors through DLPack's C interface, which torch.Tensor offers as a table of
// functions. So no module links torch, and a tensor costs a fifth of what its Python attributes would.
#pragma once

#define PYBIND11_NO_ASSERT_GIL_HELD_INCREF_DECREF  // or each reference that is counted costs two calls
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <memory>

#include "platform/tensor.h"

namespace yf::dlpack {

// The layouts of DLPack 1.x, as far as they are used.

constexpr int32_t kCpu = 1;

struct Type {
  enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 } code;
  uint8_t bits;
  uint16_t lanes = 1;
};

struct View {
  void* data;
  int32_t device_type, device_index, dims;
  Type type;
  int64_t *size, *stride;
  uint64_t byte_offset;
};

struct Version {
  uint32_t major_number, minor_number;
};

struct Owned {
  Version version;
  void* owner;
  void (*release)(Owned*);
  uint64_t flags;
  View view;
};

// A function gives 0, or else has set a Python error.
struct Functions {
  Version version;
  void *older, *allocate, *own_from_python;
  int (*to_python)(Owned*, void** tensor);
  int (*view_from_python)(void* tensor, View*);
};

struct Torch {
  PyTypeObject* tensor_type;
  const Functions* functions;
};

inline Torch torch;  // set when the module is imported

inline void find_torch() {
  const pybind11::handle type = pybind11::object(pybind11::module_::import("torch").attr("Tensor")).release();
  const auto* functions = pybind11::capsule(type.attr("__dlpack_c_exchange_api__")).get_pointer<Functions>();
  while (functions && functions->version.major_number != 1)
    functions = static_cast<Functions*>(functions->older);
  if (!functions || !functions->view_from_python) throw std::runtime_error("this torch lacks DLPack 1.x");
  torch = {reinterpret_cast<PyTypeObject*>(type.ptr()), functions};
}

// False if the kernels have no such type or so many dimensions.
inline bool to_tensor(const View& view, Tensor& tensor) {
  if (view.dims > Tensor::kMaxDims) return false;
  tensor.dims = view.dims;
  for (int i = 0; i < view.dims; ++i) tensor.size[i] = view.size[i], tensor.stride[i] = view.stride[i];
  tensor.data.address = view.data ? static_cast<char*>(view.data) + view.byte_offset : nullptr;
  const auto is = [&](Type::Code code, int bits, DType type) {
    tensor.data.type = type;
    return view.type.code == code && view.type.bits == bits;
  };
  return is(Type::kFloat, 32, DType::kFloat32) || is(Type::kInt, 64, DType::kInt64) ||
         is(Type::kFloat, 16, DType::kFloat16) || is(Type::kBFloat, 16, DType::kBFloat16) ||
         is(Type::kFloat, 64, DType::kFloat64) || is(Type::kInt, 32, DType::kInt32) ||
         is(Type::kUnsigned, 8, DType::kUInt8) || is(Type::kBool, 8, DType::kUInt8);
}

// Sizes outlive the memory of a tensor whose storage was freed, as sharded training does.
inline bool has_memory(const Tensor& tensor) { return tensor.data.address || tensor.elements() == 0; }

// A dense result on the CPU, float32 or int64, that a kernel fills and torch then takes over. It takes a
// third of the time of torch.empty.
class Result {
 public:
  Result(DType type, std::initializer_list<int64_t> sizes) {
    Tensor tensor{{nullptr, type}, static_cast<int>(sizes.size())};
    std::copy(sizes.begin(), sizes.end(), tensor.size);
    int64_t elements = 1;
    for (int i = tensor.dims - 1; i >= 0; --i) {
      tensor.stride[i] = elements;
      elements *= std::max(tensor.size[i], int64_t{1});
    }
    header_.reset(static_cast<Header*>(std::malloc(sizeof(Header) + tensor.bytes())));
    if (!header_) throw std::bad_alloc();
    tensor.data.address = header_.get() + 1;
    header_->tensor = tensor;
  }

  const Tensor& tensor() const { return header_->tensor; }

  void shorten(int64_t length) { header_->tensor.size[0] = length; }

  pybind11::object to_python() {
    auto& [owned, tensor] = *header_.release();
    const Type type = tensor.data.type == DType::kInt64 ? Type{Type::kInt, 64} : Type{Type::kFloat, 32};
    owned = {{1, 0},
             nullptr,
             [](Owned* header) { std::free(header); },
             0,
             {tensor.data.address, kCpu, 0, tensor.dims, type, tensor.size, tensor.stride, 0}};
    void* made;
    if (torch.functions->to_python(&owned, &made)) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(made));
  }

 private:
  struct alignas(16) Header {  // the elements follow it
    Owned owned;
    Tensor tensor;
  };

  struct Free {
    void operator()(Header* header) const { std::free(header); }
  };

  std::unique_ptr<Header, Free> header_;
};

}  // namespace yf::dlpack
