#include "heads/registry.h"

namespace yf {
namespace {

template <size_t kIndex = 0>
AnyHead read_head(const std::string& kind, const Fields& fields) {
  if constexpr (kIndex == std::variant_size_v<AnyHead>) {
    throw std::invalid_argument("no kernel is registered for the head " + kind);
  } else {
    using Candidate = std::variant_alternative_t<kIndex, AnyHead>;
    return kind == Candidate::kName ? AnyHead(Candidate(fields)) : read_head<kIndex + 1>(kind, fields);
  }
}

}  // namespace

std::shared_ptr<const Plan> read_plan(const Fields& fields) {
  return std::make_shared<Plan>(
      Plan{read_head(fields["kind"].text, fields), fields.of_plan("scale"), fields.of_plan("encoded")});
}

}  // namespace yf
