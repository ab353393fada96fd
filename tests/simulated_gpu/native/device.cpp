// Gives torch's CPU build real `cuda:N` tensors. It has CUDA's dispatch key, but nothing behind it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "launch.h"

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex card) const override { return card == sim::ledger.card; }
  DeviceIndex deviceCount() const override { return sim::visible_cards; }
  DeviceIndex getCurrentDevice() const override { return sim::current_card; }
  bool isPinnedPtr(const void* data) const override { return sim::PinnedAllocator::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &sim::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &sim::card_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace sim {
using std::optional;

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &card_allocator);
constexpr DispatchKeySet ON_CARD(DispatchKey::CUDA);

Tensor empty(IntArrayRef size, optional<ScalarType> type, optional<Layout>, optional<Device> device,
             optional<bool>, optional<MemoryFormat> format) {
  DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &card_allocator, ON_CARD, dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> type,
                     optional<Layout>, optional<Device> device, optional<bool>) {
  DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &card_allocator, ON_CARD,
                                           dtype_or_default(type));
}

// A copy within a card is a kernel like any other. waits.py makes the others.
void copy(const OperatorHandle& op, Stack* stack) {
  auto arguments = stack->end() - 3;
  if (arguments[0].toTensor().device() == arguments[1].toTensor().device())
    return launch(op, stack);
  IValue target = arguments[0];
  Dispatcher::singleton().findSchemaOrThrow("sim::transfer", "").callBoxed(stack);
  stack->push_back(target);
}

// The copy itself, between any two devices.
void move(const Tensor& target, const Tensor& source) {
  Unobserved unobserved;
  static auto op = Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  Tensor to = on_host(target), from = on_host(source);
  if (is_capturing()) {
    recording.push_back({op, {to, from, false}, {to}});
    overwritten.emplace_back(to, to.clone());
  }
  to.copy_(from);
}

void resize_storage(Storage storage, int64_t bytes) {
  DeviceGuard guard(storage.device());
  auto data = card_allocator.allocate(bytes);
  if (auto kept = std::min<size_t>(bytes, storage.nbytes()))
    std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// Each operator that has a kernel for the CPU gets `launch`. Those in `ruled` have Python's rule
// as their CUDA kernel, which then finds `launch` under a spare key.
void register_kernels(std::vector<std::string> ruled) {
  auto& dispatcher = Dispatcher::singleton();
  std::map<std::string, torch::Library*> libraries;
  for (auto space : {"aten", "sim_triton"})
    libraries[space] =
        new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);
  for (auto& name : dispatcher.getAllOpNames()) {
    auto library = libraries.find(std::string(name.getNamespace().value_or("")));
    auto op = dispatcher.findSchema(name);
    if (library == libraries.end() || !op) continue;
    auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    auto base = name_of(*op);
    bool is_whole = base == "convolution" || base == "convolution_backward" ||
                    (base.starts_with("_foreach") && !name.overload_name.ends_with("out"));
    bool is_view = op->schema().hasAnyAliasInfo() && !op->schema().is_mutable();
    if (!(has(DispatchKey::CPU) || is_whole) || is_view) continue;
    if (has(DispatchKey::CompositeImplicitAutograd) || has(DispatchKey::CUDA)) continue;
    bool has_rule = std::count(ruled.begin(), ruled.end(), base);
    auto kernel = torch::CppFunction::makeFromBoxedFunction<launch>();
    auto key = has_rule ? DispatchKey::PrivateUse3 : DispatchKey::CUDA;
    library->second->impl(toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
  }
}

Dict<std::string, int64_t> memory() {
  std::lock_guard guard(ledger.lock);
  Dict<std::string, int64_t> books;
  books.insert("card", ledger.card);
  books.insert("allocated", ledger.live);
  books.insert("max_allocated", ledger.peak);
  books.insert("reserved", ledger.reserved());
  books.insert("max_reserved", ledger.peak_reserved);
  return books;
}

void reset_peaks() {
  std::lock_guard guard(ledger.lock);
  ledger.peak = ledger.live;
  ledger.peak_reserved = ledger.reserved();
}

void free_pool(int64_t pool) {
  std::lock_guard guard(ledger.lock);
  ledger.spare.erase(pool);
}

Dict<std::string, int64_t> launches_so_far() {
  std::lock_guard guard(counting);
  Dict<std::string, int64_t> counts;
  for (auto& [name, times] : launches) counts.insert(name, times);
  return counts;
}

TORCH_LIBRARY(sim, m) {
  m.def("wait(str why) -> ()");
  m.def("transfer(Tensor target, Tensor source, bool non_blocking) -> ()");
  m.def("register_kernels", register_kernels);
  m.def("on_host", on_host);
  m.def("move", move);
  m.def("generator", [](int64_t card) { return generator(card); });

  m.def("show_cards", [](int64_t count) { visible_cards = count; });
  m.def("current_card", []() -> int64_t { return current_card; });
  m.def("set_card", [](int64_t card) { Guard().setDevice(Device(kCUDA, card)); });
  m.def("claim", claim);

  m.def("memory", memory);
  m.def("limit_memory", [](int64_t bytes) { ledger.limit = bytes; });
  m.def("reset_peaks", reset_peaks);
  m.def("resize_storage", resize_storage);

  m.def("launches", launches_so_far);
  m.def("count", count);
  m.def("set_counted", [](bool counted) { return std::exchange(is_counted, counted); });

  m.def("is_capturing", is_capturing);
  m.def("begin_capture", begin_capture);
  m.def("spoil_capture", [] { capture.is_spoilt = true; });
  m.def("end_capture", end_capture);
  m.def("replay", replay);
  m.def("free_graph", [](int64_t graph) { tapes.erase(graph); });
  m.def("free_pool", free_pool);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace sim
