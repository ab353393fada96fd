// The one kernel behind every operator: it checks devices, then runs the CPU's on the same memory.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "tape.h"

namespace sim {

static std::mutex counting;
static auto& launches = *new std::map<std::string, int64_t>;
static thread_local bool is_counted = true;

inline void count(std::string name, int64_t times) {
  std::lock_guard guard(counting);
  if (is_counted) launches[name] += times;
}

inline const at::Generator& generator(int64_t card) {
  static auto& generators = *new std::vector<at::Generator>([] {
    std::vector<at::Generator> made;
    for (int i = 0; i < CARDS; i++) made.push_back(at::detail::createCPUGenerator());
    return made;
  }());
  return generators.at(card);
}

inline Tensor laid_out_like(const Tensor& like, Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key),
                                                    like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return laid_out_like(tensor, block_of(tensor.storage()).host, DispatchKey::CPU);
}

inline std::string name_of(const OperatorHandle& op) {
  auto& name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

inline bool writes(const Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// CUDA reads a 0-dimensional host tensor as a number in these operators.
inline bool takes_host_scalars(const OperatorHandle& op) {
  static const std::set<std::string> others = {
      "fill_", "masked_fill_", "index_fill_", "where", "floor_divide", "floor_divide_", "rsub",
      "_index_put_impl_", "_fused_adam_", "_fused_adamw_"};
  auto name = name_of(op);
  return op.hasTag(at::Tag::pointwise) || others.count(name) || name.starts_with("_foreach");
}

inline Device common_device(const OperatorHandle& op, const Stack& arguments) {
  auto tensors = tensors_in(arguments);
  Device device(kCUDA, current_card);
  for (auto& value : arguments)
    if (value.isDevice() && value.toDevice().has_index()) device = value.toDevice();
  auto first = std::find_if(tensors.begin(), tensors.end(), [](auto& t) { return t.is_cuda(); });
  if (first != tensors.end()) device = first->device();
  for (size_t i = 0; i < arguments.size(); i++)
    for (auto& t : tensors_in(arguments[i])) {
      if (t.device() == device || t.unsafeGetTensorImpl()->is_wrapped_number()) continue;
      bool is_number = t.is_cpu() && !t.dim() && !writes(op.schema().arguments()[i]);
      TORCH_CHECK(is_number && takes_host_scalars(op),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", t.device(), ", in ", op.schema().name());
    }
  return device;
}

// Tensor cores sum half types in float32. So does this, which most CPUs also do much faster.
inline void compute(const OperatorHandle& op, Stack& stack) {
  static const std::set<std::string> products = {"convolution", "convolution_backward", "mm",
                                                 "bmm", "addmm", "baddbmm"};
  if (!products.count(name_of(op)) || op.schema().is_mutable()) return op.callBoxed(stack);
  auto tensors = tensors_in(stack);
  auto type = tensors[0].scalar_type();
  auto is_alike = [&](auto& t) { return t.scalar_type() == type; };
  if (!isReducedFloatingType(type) || !std::all_of(tensors.begin(), tensors.end(), is_alike))
    return op.callBoxed(stack);
  for (auto& value : stack) value = map_tensors(value, [](auto& t) { return t.to(kFloat); });
  op.callBoxed(stack);
  for (auto& value : stack) value = map_tensors(value, [&](auto& t) { return t.to(type); });
}

// Carries one call's arguments to the host, and its results back to the card.
struct Crossing {
  Device device;
  std::vector<std::pair<Tensor, Tensor>> tensors;  // on the card, and on the host
  std::vector<Storage> storages;

  IValue to_host(const IValue& value, const Argument& argument) {
    if (value.isDevice()) return Device(kCPU);
    if (value.isStorage()) return block_of(storages.emplace_back(value.toStorage())).host;
    if (argument.name() == "generator") {
      TORCH_CHECK(value.isNone() || value.toGenerator() == generator(device.index()),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator(device.index());
    }
    return map_tensors(value, [&](const Tensor& t) {
      if (t.unsafeGetTensorImpl()->is_wrapped_number()) return t;
      if (t.is_cpu()) return t.clone();  // a graph keeps a number as it is now
      storages.push_back(t.storage());
      return tensors.emplace_back(t, on_host(t)).second;
    });
  }

  Storage to_card(const Storage& host) {
    for (auto& storage : storages) {
      if (!block_of(storage).host.is_alias_of(host)) continue;
      if (storage.data() != host.data()) {  // the kernel has resized it
        storage.set_data_ptr_noswap(on_card(host, device));
        storage.set_nbytes(host.nbytes());
      }
      return storage;
    }
    return storages.emplace_back(Storage::use_byte_size_t(), host.nbytes(), on_card(host, device),
                                 &card_allocator, /*resizable=*/true);
  }

  Tensor to_card(const Tensor& result) {
    auto storage = to_card(result.storage());
    for (auto& [tensor, host] : tensors) {
      if (!host.is_same(result)) continue;
      auto* impl = tensor.unsafeGetTensorImpl();
      if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
      if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides() ||
          tensor.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      return tensor;
    }
    return laid_out_like(result, storage, DispatchKey::CUDA);
  }
};

inline void launch(const OperatorHandle& op, Stack* stack) {
  auto& schema = op.schema().arguments();
  Stack call(stack->end() - schema.size(), stack->end());
  stack->resize(stack->size() - schema.size());
  Crossing crossing{common_device(op, call)};
  DeviceGuard on_its_card(crossing.device);
  Unobserved unobserved;

  auto name = name_of(op);
  bool is_kernel = name != "resize_" && name != "set_", is_taped = is_kernel && is_capturing();
  if (is_kernel && !is_taped) count(name, 1);
  for (size_t i = 0; i < schema.size(); i++) {
    if (is_taped && writes(schema[i]))
      for (auto& t : tensors_in(call[i])) overwritten.emplace_back(on_host(t), on_host(t).clone());
    call[i] = crossing.to_host(call[i], schema[i]);
  }
  Stack results = call;
  compute(op, results);
  size_t given = crossing.storages.size();
  for (auto& result : results)
    stack->push_back(map_tensors(result, [&](auto& t) { return crossing.to_card(t); }));
  if (!is_taped) return;
  recording.push_back({op, call, tensors_in(results)});
  // Indices stay as they are, since the next capture computes with them.
  for (auto& t : recording.back().results)
    for (size_t i = given; t.is_floating_point() && i < crossing.storages.size(); i++)
      if (block_of(crossing.storages[i]).host.is_alias_of(t.storage()))
        unwritten.push_back(t.storage());
}

}  // namespace sim
