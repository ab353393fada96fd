// Each thread's current card and stream, and which streams a graph is capturing.
// Work is done at once on every stream, so races between streams do not show.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <set>

namespace sim {
using namespace c10;

constexpr int CARDS = 8;
static int64_t visible_cards = CARDS;
static thread_local DeviceIndex current_card = 0;  // as in CUDA, a new thread starts on GPU 0
static thread_local StreamId current_streams[CARDS] = {};

static struct {
  std::mutex lock;
  std::set<StreamId> streams;
  int64_t pool = 0;
  std::atomic<bool> is_spoilt = false;
} capture;

inline bool captures(StreamId stream) {
  std::lock_guard guard(capture.lock);
  return capture.streams.count(stream);
}

inline bool is_capturing() { return captures(current_streams[current_card]); }

// waits.py decides whether the host may wait here.
inline void host_waits(const char* why) {
  Stack stack{why};
  Dispatcher::singleton().findSchemaOrThrow("sim::wait", "").callBoxed(stack);
}

struct Guard final : impl::DeviceGuardImplInterface {
  struct Mark {
    StreamId stream;
    std::chrono::steady_clock::time_point time;
  };

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return visible_cards; }
  Device getDevice() const override { return {kCUDA, current_card}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < visible_cards, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }

  Device indexed(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, indexed(device), current_streams[indexed(device).index()]);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, indexed(device));
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> made = 0;
    return Stream(Stream::UNSAFE, indexed(device), ++made);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    auto old = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    if (!*event) *event = new Mark;
    *static_cast<Mark*>(*event) = {stream.id(), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto time = static_cast<Mark*>(end)->time - static_cast<Mark*>(start)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }
  // A stream that waits for a capturing one joins its capture.
  void block(void* event, const Stream& stream) const override {
    if (!event || !captures(static_cast<Mark*>(event)->stream)) return;
    if (!stream.id()) capture.is_spoilt = true;
    TORCH_CHECK(stream.id(), "CUDA error: operation would make the legacy stream depend on a "
                             "capturing blocking stream");
    std::lock_guard guard(capture.lock);
    capture.streams.insert(stream.id());
  }

  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { host_waits("Event.synchronize"); }
  void synchronizeStream(const Stream&) const override { host_waits("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { host_waits("synchronize"); }
};

}  // namespace sim
