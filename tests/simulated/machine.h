// The simulated GPU's memory, streams and generator.
//
// Kernels run at once, on the CPU. A non-blocking copy waits in its stream's queue, and lands only
// when something waits for it. Vector clocks tell which work a stream has waited for, and a copy
// that could overtake other work delivers NaNs. So a missing wait gives wrong values every time.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <deque>
#include <map>
#include <mutex>

namespace sim {

// An older torch asks a device's Python module about its memory.
#if HAS_MEMORY_INTERFACE
using BaseAllocator = c10::DeviceAllocator;
#else
using BaseAllocator = c10::Allocator;
#endif

constexpr auto KIND = c10::DeviceType::PrivateUse1;
inline const c10::Device DEVICE(KIND, 0);
inline const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// The first is the default stream. New ones are handed out in turn, as CUDA's are.
constexpr int STREAMS = 4;
using Clock = std::array<int64_t, STREAMS>;

struct Copy {
  int64_t tick;
  c10::Storage from, to;
  size_t from_offset, to_offset, bytes;
  bool overtakes;
};

struct Stream {
  Clock seen{};  // For each stream, the latest tick that this one has waited for.
  std::deque<Copy> queue;
};

// An allocation. For each stream it knows the ticks of the latest use, write and queued copy.
struct Block {
  c10::Storage memory;
  int64_t bytes;
  int owner;
  Clock used{}, written{}, queued{};
};

struct Machine {
  std::recursive_mutex mutex;
  std::array<Stream, STREAMS> streams;
  std::map<const char*, size_t> pinned;
  // Python reads and sets these by name.
  std::map<std::string, int64_t> counters{
      {"capacity", 8'000'000'000}, {"cap", INT64_MAX}, {"outside", 0}, {"forbids_waits", 0},
      {"keeps_layout", 0},
      {"pinnable", INT64_MAX},     {"pinned", 0},      {"pins", 0},    {"live", 0},
      {"peak", 0},                 {"torchs_peak", 0}, {"ever", 0},    {"transferred", 0},
      {"waits", 0},                {"races", 0},       {"streams", 0}};
};

// It is never destroyed, since tensors may outlive static objects.
inline Machine& machine = *new Machine;
inline thread_local int current = 0;
using Lock = std::lock_guard<std::recursive_mutex>;

inline int64_t& counter(const std::string& name) { return machine.counters.at(name); }

// These bytes are a NaN in every floating-point type.
inline void spoil(void* data, size_t bytes) { memset(data, 0xFF, bytes); }

inline void land(int stream, int64_t tick) {
  auto& queue = machine.streams[stream].queue;
  for (; !queue.empty() && queue.front().tick <= tick; queue.pop_front()) {
    const Copy& copy = queue.front();
    auto to = static_cast<char*>(copy.to.mutable_data()) + copy.to_offset;
    memcpy(to, static_cast<const char*>(copy.from.data()) + copy.from_offset, copy.bytes);
    if (copy.overtakes) spoil(to, copy.bytes);
  }
}

inline void wait(int stream, const Clock& until) {
  Lock lock(machine.mutex);
  auto& seen = machine.streams[stream].seen;
  for (int other = 0; other < STREAMS; ++other) {
    land(other, until[other]);
    seen[other] = std::max(seen[other], until[other]);
  }
}

// Whatever the host starts afterwards, on any stream, comes after that work.
inline void wait_on_host(Clock until) {
  Lock lock(machine.mutex);
  TORCH_CHECK(!counter("forbids_waits"), "called a synchronizing sim operation");
  ++counter("waits");
  for (int stream = 0; stream < STREAMS; ++stream) wait(stream, until);
}

inline Clock now(int stream) {
  Lock lock(machine.mutex);
  return machine.streams[stream].seen;
}

// Notes a use on the current stream, and says whether another stream's work could collide with it.
inline bool use(Block& block, bool writes) {
  auto& seen = machine.streams[current].seen;
  bool races = false;
  for (int other = 0; other < STREAMS; ++other) {
    races |= (writes ? block.used : block.written)[other] > seen[other];
  }
  block.used[current] = ++seen[current];
  if (writes) block.written[current] = seen[current];
  counter("races") += races;
  return races;
}

// As in torch's caching allocators, the stream that made a block may reuse it at once.
inline void release(void* context) {
  Lock lock(machine.mutex);
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  counter("live") -= block->bytes;
  for (int other = 0; other < STREAMS; ++other) {
    int64_t seen = machine.streams[block->owner].seen[other];
    if (block->queued[other] > seen) spoil(block->memory.mutable_data(), block->bytes);
    counter("races") += block->written[other] > seen;
  }
}

inline int64_t free_bytes() {
  return std::max<int64_t>(0, counter("capacity") - counter("outside") - counter("live"));
}

inline void require(int64_t bytes) {
  Lock lock(machine.mutex);
  bool fits = bytes <= free_bytes() && bytes <= counter("cap") - counter("live");
  TORCH_CHECK_WITH(OutOfMemoryError, fits || !bytes,
                   "sim out of memory. Tried to allocate ", bytes, " bytes");
}

// Makes host memory the device's, so that a kernel's result needs no copy.
inline c10::DataPtr adopt(c10::Storage memory) {
  Lock lock(machine.mutex);
  int64_t bytes = memory.nbytes();
  require(bytes);
  counter("live") += bytes;
  counter("ever") += bytes;
  for (auto name : {"peak", "torchs_peak"}) counter(name) = std::max(counter(name), counter("live"));
  auto block = new Block{memory, bytes, current};
  use(*block, false);  // Earlier work on this stream may still be using that memory.
  return {memory.mutable_data(), block, &release, DEVICE};
}

struct PlainAllocator : BaseAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    require(bytes);
    c10::Storage memory(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true);
    spoil(memory.mutable_data(), bytes);
    return adopt(memory);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

struct Allocator final : PlainAllocator {
#if HAS_MEMORY_INTERFACE
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override { counter("ever") = 0; }
  void resetPeakStats(c10::DeviceIndex) override { counter("torchs_peak") = counter("live"); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {free_bytes(), counter("capacity")};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* stat : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      stat->current = counter("live");
      stat->peak = counter("torchs_peak");
      stat->allocated = counter("ever");
    }
    return stats;
  }
#endif
};

struct PinnedAllocator final : c10::Allocator {
  static void unpin(void* data) {
    Lock lock(machine.mutex);
    counter("pinned") -= machine.pinned.extract(static_cast<char*>(data)).mapped();
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    Lock lock(machine.mutex);
    ++counter("pins");
    bytes = std::max<size_t>(bytes, 1);
    TORCH_CHECK(counter("pinned") + int64_t(bytes) <= counter("pinnable"), "sim error: out of memory");
    void* data = c10::alloc_cpu(bytes);
    spoil(data, bytes);
    counter("pinned") += machine.pinned[static_cast<char*>(data)] = bytes;
    return {data, data, &unpin, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

inline bool is_pinned(const void* data) {
  Lock lock(machine.mutex);
  return machine.pinned.count(static_cast<const char*>(data));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(int id) { return c10::Stream(c10::Stream::UNSAFE, DEVICE, id); }
  c10::DeviceType type() const override { return KIND; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    return stream(1 + counter("streams")++ % (STREAMS - 1));
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current, next.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Clock(now(on.id()))), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event) wait(on.id(), *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) wait_on_host(*static_cast<Clock*>(event));
  }
  void synchronizeStream(const c10::Stream& on) const override { wait_on_host(now(on.id())); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all;
    for (int id = 0; id < STREAMS; ++id) all[id] = now(id)[id];
    wait_on_host(all);
  }
  // Code that polls would otherwise poll for ever.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const c10::Stream& on) const override {
    synchronizeStream(on);
    return true;
  }
};

// It draws as the CPU's does, from a state of its own.
struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = DEVICE;
    key_set_ = KEYS;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto allocator = new PinnedAllocator;
    return allocator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const {
    return at::make_generator<Generator>();
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    static auto generator = new at::Generator(getNewGenerator(0));
    return *generator;
  }
};

}  // namespace sim
