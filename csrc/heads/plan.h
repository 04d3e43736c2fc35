// How a yolo_fast.ops.plan.Plan, which is a head on one geometry, gets from Python to the kernels. This is
// all that the bindings know of heads.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "platform/tensor.h"

namespace yf {

using Tensors = std::vector<Tensor>;

// A Python value: None, a number, a string, or a tuple of values.
struct Field {
  enum class Type { kNone, kNumber, kText, kTuple };

  std::string name;
  Type type = Type::kNone;
  double number = 0;
  int64_t integer = 0;  // the same, where it is an int
  std::string text = {};
  std::vector<Field> items = {};

  bool is_none() const { return type == Type::kNone; }
  const Field& operator[](size_t i) const { return items.at(i); }

  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  operator T() const {
    if (type != Type::kNumber) throw std::invalid_argument("the kernels need a number as " + name);
    return std::is_integral_v<T> ? static_cast<T>(integer) : static_cast<T>(number);
  }
};

class Fields {
 public:
  // Takes an attribute's path from the plan, and throws if there is no such attribute.
  using Reader = std::function<Field(const std::string&)>;

  explicit Fields(Reader reader) : reader_(std::move(reader)) {}

  Field of_plan(const std::string& path) const { return reader_(path); }
  Field operator[](const char* name) const { return reader_(std::string("head.") + name); }

  // The head's table, such as its class weights, in host memory that outlasts the call. May be null.
  template <class T>
  const T* table() const {
    return reinterpret_cast<const T*>(static_cast<uintptr_t>(of_plan("table_address")));
  }

 private:
  Reader reader_;
};

struct Plan;  // in registry.h

std::shared_ptr<const Plan> read_plan(const Fields& fields);

}  // namespace yf
