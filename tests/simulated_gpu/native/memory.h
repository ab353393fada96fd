// A card's memory. Each of its storages is a storage of the host under another device's name.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "streams.h"

namespace sim {

// The books of the one card that a process may use.
struct Ledger {
  std::mutex lock;
  int64_t card = -1, limit = 0, live = 0, peak = 0, peak_reserved = 0;
  std::map<int64_t, int64_t> spare;  // by pool of graphs: the bytes that it holds and that are free

  int64_t reserved() const {
    int64_t bytes = live;
    for (auto [pool, held] : spare) bytes += held;
    return bytes;
  }
};
static auto& ledger = *new Ledger;  // never destroyed, since tensors outlive static objects

inline void claim(int64_t card) {
  TORCH_CHECK(card < visible_cards, "CUDA error: invalid device ordinal");
  std::lock_guard guard(ledger.lock);
  if (ledger.card < 0) ledger.card = card;
  TORCH_CHECK(ledger.card == card, "This process works on cuda:", ledger.card,
              ", but takes memory on cuda:", card, " as well");
}

inline std::string in_mib(int64_t bytes) { return str(std::round(bytes / 10485.76) / 100, " MiB"); }

inline void take(int64_t bytes, int64_t pool) {
  std::lock_guard guard(ledger.lock);
  int64_t reused = pool ? std::min(bytes, ledger.spare[pool]) : 0;
  int64_t room = ledger.limit - ledger.reserved();
  TORCH_CHECK_WITH(OutOfMemoryError, bytes == reused || bytes - reused <= room,
                   "CUDA out of memory. Tried to allocate ", in_mib(bytes), ". GPU ", ledger.card,
                   " has a total capacity of ", in_mib(ledger.limit), " of which ",
                   in_mib(std::max<int64_t>(room, 0)), " is free.");
  if (pool) ledger.spare[pool] -= reused;
  ledger.live += bytes;
  ledger.peak = std::max(ledger.peak, ledger.live);
  ledger.peak_reserved = std::max(ledger.peak_reserved, ledger.reserved());
}

// NaN in every floating type, so that a read of memory that holds nothing shows.
inline void spoil(const Storage& host) {
  if (host.nbytes()) std::memset(host.mutable_data(), 0xff, host.nbytes());
}

struct Block {
  Storage host;
  const void* data;
  int64_t bytes, pool;
};

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  bool in_a_graph = block->host.use_count() > 1 && block->host.data() == block->data;
  if (in_a_graph && !block->pool) spoil(block->host);  // a graph does not keep its inputs alive
  std::lock_guard guard(ledger.lock);
  ledger.live -= block->bytes;
  if (ledger.spare.count(block->pool)) ledger.spare[block->pool] += block->bytes;
}

inline DataPtr on_card(const Storage& host, Device device) {
  int64_t bytes = (host.nbytes() + 511) / 512 * 512;  // as CUDA's caching allocator rounds
  int64_t pool = is_capturing() ? capture.pool : 0;
  claim(device.index());
  take(bytes, pool);
  return {host.mutable_data(), new Block{host, host.data(), bytes, pool}, release, device};
}

inline Block& block_of(const Storage& storage) {
  auto* block = storage.data_ptr().cast_context<Block>(release);
  TORCH_CHECK(block, "This storage was not made by the simulated GPU");
  return *block;
}

struct CardAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Storage host(Storage::use_byte_size_t(), bytes, GetCPUAllocator(), /*resizable=*/true);
    auto data = on_card(host, Device(kCUDA, current_card));
    spoil(host);
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
static auto& card_allocator = *new CardAllocator;

struct PinnedAllocator final : Allocator {
  static inline std::mutex lock;
  static inline auto& pinned = *new std::set<const void*>;

  static void unpin(void* data) {
    std::lock_guard guard(lock);
    pinned.erase(data);
    free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    return pinned.count(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(std::max<size_t>(bytes, 1));
    std::lock_guard guard(lock);
    pinned.insert(data);
    return {data, data, unpin, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
static auto& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
