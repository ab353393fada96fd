// A graph is a tape of CPU kernels. A capture runs them, for their results' shapes, and then
// undoes their writes.
#pragma once
#include <ATen/core/Tensor.h>

#include "memory.h"

namespace sim {
using at::Tensor;

// Replaces each tensor in an operator's argument or result by `change(tensor)`.
template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (auto& value : values) map_tensors(value, [&](auto& t) { return tensors.emplace_back(t); });
  return tensors;
}

// The host's work for a kernel is hidden from autograd, autocast and Python's modes.
struct Unobserved : impl::ExcludeDispatchKeyGuard {
  Unobserved()
      : ExcludeDispatchKeyGuard(autograd_dispatch_keyset_with_ADInplaceOrView |
                                autocast_dispatch_keyset | python_ks) {}
};

struct Call {
  OperatorHandle op;
  Stack arguments;
  std::vector<Tensor> results;
};

static auto& tapes = *new std::map<int64_t, std::vector<Call>>;
static auto& recording = *new std::vector<Call>;
static auto& overwritten = *new std::vector<std::pair<Tensor, Tensor>>;
static auto& unwritten = *new std::vector<Storage>;  // results that only a replay will fill

inline void begin_capture(int64_t pool) {
  std::lock_guard guard(capture.lock);
  capture.streams = {current_streams[current_card]};
  capture.pool = pool;
  capture.is_spoilt = false;
}

// Returns whether the capture is good.
inline bool end_capture(int64_t graph) {
  {
    std::lock_guard guard(capture.lock);
    capture.streams.clear();
  }
  Unobserved unobserved;
  for (; !overwritten.empty(); overwritten.pop_back()) {
    auto& [tensor, values] = overwritten.back();
    if (tensor.sizes() == values.sizes()) tensor.copy_(values);
  }
  for (auto& storage : std::exchange(unwritten, {})) spoil(storage);
  tapes[graph] = std::exchange(recording, {});
  return !capture.is_spoilt;
}

inline void compute(const OperatorHandle& op, Stack& stack);

inline void replay(int64_t graph) {
  Unobserved unobserved;
  for (auto& call : tapes.at(graph)) {
    Stack stack = call.arguments;
    compute(call.op, stack);
    auto fresh = tensors_in(stack);
    for (size_t i = 0; i < fresh.size(); i++)
      if (!fresh[i].is_same(call.results[i])) call.results[i].copy_(fresh[i]);
  }
}

}  // namespace sim
