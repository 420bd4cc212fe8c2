// A torch accelerator that computes on the CPU, and fails wherever CUDA could go wrong.
//
// Ops run at once, on the CPU's kernels. What a GPU would do late is modelled with vector clocks:
// each stream, each event and the host know up to which time of each stream they have waited.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include <cstring>
#include <list>
#include <map>
#include <set>

// From ATen/autocast_mode.h, which takes a minute to compile.
namespace at::autocast {
Tensor cached_cast(ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
ScalarType get_autocast_dtype(DeviceType device_type);
}  // namespace at::autocast

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stream;
using Stack = std::vector<IValue>;
using Lock = std::lock_guard<std::mutex>;

constexpr auto STRICT = c10::DeviceType::PrivateUse1;
constexpr int MAX_DEVICES = 16;
// Set in every device pointer. No such address can be mapped, so the host crashes on it.
constexpr uintptr_t DEVICE_BIT = uintptr_t{1} << 54;
// NaN in every floating-point type, and -1 in the signed integers.
constexpr int POISON = 0xFF;
constexpr int POLLS_UNTIL_DONE = 3;
constexpr int SLOW_POLLS_UNTIL_DONE = 200;

// State

// A stream's number is its device's index for a default stream, and its id otherwise.
using Clock = std::map<int64_t, int64_t>;

// A moment on one stream.
struct Time {
  int64_t stream;
  int64_t tick;
};

struct Access {
  Time time;
  size_t begin, end;
  bool is_dense, is_write;
  std::string op;
};

// One allocation on the device.
struct Block {
  std::shared_ptr<void> memory;
  size_t size;
  DeviceIndex device;
  int64_t stream;
  std::set<int64_t> recorded_streams;
  std::vector<Access> accesses;
};

struct PinnedRange {
  size_t size;
  // Empty for memory that its owner has registered.
  std::shared_ptr<void> memory;
};

// An asynchronous copy that the host has not waited for.
struct PendingCopy {
  Time time;
  bool is_to_host;
  char* host;
  // What the host will get, or what it had when the copy began.
  std::string bytes;
  std::shared_ptr<void> memory;
  const Block* block;
};

struct StreamState {
  DeviceIndex device = 0;
  Clock clock;
  int polls = 0;
  // Other streams' use of blocks that were freed, which this stream may now allocate again.
  std::vector<Access> freed;
};

struct Event {
  Clock clock;
  int polls = 0;
  std::chrono::steady_clock::time_point recorded;
};

struct State {
  std::mutex mutex;
  std::map<int64_t, StreamState> streams;
  int64_t next_stream = MAX_DEVICES;
  Clock host;
  std::map<uintptr_t, Block*> blocks;
  std::map<uintptr_t, PinnedRange> pinned;
  std::list<PendingCopy> copies;
  c10::CachingDeviceAllocator::DeviceStats stats[MAX_DEVICES];
  std::atomic<bool> is_initialized = false;
  bool is_bad_fork = false;
  std::atomic<void (*)(const char*, const char*, int64_t)> listener = nullptr;
};

// Never destroyed, since tensors are still freed while the process exits.
State& state = *new State;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[MAX_DEVICES] = {};

// The listener is Python's, so the lock must not be held.
void report(const char* kind, const std::string& what, int64_t bytes = 0) {
  if (auto listener = state.listener.load()) listener(kind, what.c_str(), bytes);
}

bool has_fault(const char* fault) {
  const char* value = getenv("STRICT_DEVICE_FAULT");
  return value && !strcmp(value, fault);
}

DeviceIndex device_count() {
  if (has_fault("missing")) return 0;
  const char* value = getenv("STRICT_DEVICE_COUNT");
  return value ? std::min(atoi(value), MAX_DEVICES) : 8;
}

void initialize() {
  TORCH_CHECK(!state.is_bad_fork, "Cannot re-initialize the strict device in a forked subprocess");
  TORCH_CHECK(device_count() > 0, "No strict devices are available");
  state.is_initialized = true;
}

DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < device_count(), "strict error: invalid device ordinal ", int(index));
  return index;
}

// Clocks. The functions that take no lock need it held.

int64_t number_of(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }

int64_t current_stream(DeviceIndex device) {
  return current_streams[device] ? current_streams[device] : device;
}

void join(Clock& clock, const Clock& other) {
  for (auto [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

bool covers(const Clock& clock, Time time) {
  auto found = clock.find(time.stream);
  return found != clock.end() && found->second >= time.tick;
}

bool is_done(const Clock& clock) {
  for (auto [stream, tick] : clock) {
    if (tick && !covers(state.host, {stream, tick})) return false;
  }
  return true;
}

// Whether that moment is certainly over when the stream's next op starts.
bool is_before(Time time, int64_t stream) {
  return covers(state.streams[stream].clock, time) || covers(state.host, time);
}

Time next_time(int64_t stream) { return {stream, ++state.streams[stream].clock[stream]}; }

void check_source(const PendingCopy& copy) {
  TORCH_CHECK(
      !memcmp(copy.host, copy.bytes.data(), copy.bytes.size()),
      "strict: pinned memory was changed before its non_blocking copy to the device was waited for");
}

// The host learns that everything up to `clock` is over.
void finish(const Clock& clock) {
  join(state.host, clock);
  for (auto next = state.copies.begin(); next != state.copies.end();) {
    if (!covers(state.host, next->time)) {
      ++next;
      continue;
    }
    PendingCopy copy = std::move(*next);
    next = state.copies.erase(next);
    if (copy.is_to_host) {
      memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
    } else {
      check_source(copy);
    }
  }
}

void wait_for_stream(int64_t stream, const std::string& what) {
  report("wait", what);
  Lock lock(state.mutex);
  finish(state.streams[stream].clock);
}

// With a negative index, for all devices.
void wait_for_device(DeviceIndex device, const std::string& what) {
  report("wait", what);
  Lock lock(state.mutex);
  for (auto& [number, stream] : state.streams) {
    DeviceIndex own = number < MAX_DEVICES ? number : stream.device;
    if (device < 0 || own == device) finish(stream.clock);
  }
}

// Work is done only once it has been asked about a few times.
template <typename Polled>
bool poll(Polled& polled, const char* what) {
  {
    Lock lock(state.mutex);
    if (is_done(polled.clock)) return true;
    bool is_slow = has_fault("slow") || has_fault("races");
    if (++polled.polls < (is_slow ? SLOW_POLLS_UNTIL_DONE : POLLS_UNTIL_DONE)) return false;
    polled.polls = 0;
    finish(polled.clock);
  }
  report("poll", what);
  return true;
}

// Device memory

char* host_pointer(const void* pointer) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointer) & ~DEVICE_BIT);
}

std::shared_ptr<void> poisoned_memory(size_t size) {
  void* memory = aligned_alloc(64, (size + 63) / 64 * 64);
  TORCH_CHECK_WITH(OutOfMemoryError, memory, "strict: out of memory");
  memset(memory, POISON, size);
  return {memory, free};
}

Block* find_block(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  auto after = state.blocks.upper_bound(address);
  if (after == state.blocks.begin()) return nullptr;
  auto [start, block] = *std::prev(after);
  return address < start + block->size ? block : nullptr;
}

void free_block(void* context) {
  // Deleted after the lock is released.
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state.mutex);
  state.blocks.erase(reinterpret_cast<uintptr_t>(block->memory.get()) | DEVICE_BIT);
  state.stats[block->device].allocated_bytes[0].decrease(block->size);
  for (const Access& access : block->accesses) {
    bool is_recorded = block->recorded_streams.count(access.time.stream);
    if (!is_recorded && !is_before(access.time, block->stream)) {
      state.streams[block->stream].freed.push_back(access);
    }
  }
}

// Makes device memory of host memory, which `writer` has just written, if there is one.
c10::DataPtr make_block(
    std::shared_ptr<void> memory, size_t size, DeviceIndex device, const std::string& writer) {
  initialize();
  TORCH_CHECK(!has_fault("allocation"), "strict error: the device is busy or unavailable");
  if (!size) return {nullptr, Device(STRICT, device)};
  int64_t stream = current_stream(device);
  Lock lock(state.mutex);
  for (const Access& access : std::exchange(state.streams[stream].freed, {})) {
    TORCH_CHECK(
        is_before(access.time, stream), "strict: stream ", stream, " may reuse freed memory that ",
        access.op, " still uses on stream ", access.time.stream,
        ". Keep the tensor until that is waited for, or call record_stream");
  }
  auto pointer = reinterpret_cast<uintptr_t>(memory.get()) | DEVICE_BIT;
  auto* block = new Block{std::move(memory), size, device, stream, {}, {}};
  if (!writer.empty()) block->accesses.push_back({next_time(stream), 0, size, true, true, writer});
  state.blocks[pointer] = block;
  state.stats[device].allocated_bytes[0].increase(size);
  return {reinterpret_cast<void*>(pointer), block, free_block, Device(STRICT, device)};
}

bool overlap(const Access& a, const Access& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  if (a.is_dense && b.is_dense) return true;
  // Strided views may interleave.
  bool a_holds_b = a.is_dense && a.begin <= b.begin && b.end <= a.end;
  bool b_holds_a = b.is_dense && b.begin <= a.begin && a.end <= b.end;
  return a_holds_b || b_holds_a || a.begin == b.begin;
}

// What a copy reads while another stream writes it is undefined. Here it is finite, and wrong.
void spoil_copies_of(const Block* block, int64_t stream) {
  for (PendingCopy& copy : state.copies) {
    if (copy.is_to_host && copy.block == block && !is_before(copy.time, stream)) {
      std::fill(copy.bytes.begin(), copy.bytes.end(), 0);
    }
  }
}

// Notes that an op on the current stream uses the tensor. Fails if it races with another stream.
void note_access(const Tensor& tensor, bool is_write, std::string op) {
  if (!tensor.numel()) return;
  const void* storage = tensor.storage().data();
  int64_t stream = current_stream(tensor.device().index());
  Lock lock(state.mutex);
  Block* block = find_block(storage);
  TORCH_CHECK(block, "strict: ", op, " uses a tensor whose memory has been freed");
  size_t begin = host_pointer(storage) - static_cast<char*>(block->memory.get());
  begin += tensor.storage_offset() * tensor.itemsize();
  size_t end =
      begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  TORCH_CHECK(end <= block->size, "strict: ", op, " reaches beyond the tensor's memory");
  Access access{next_time(stream), begin, end, tensor.is_non_overlapping_and_dense(), is_write, op};
  for (const Access& earlier : block->accesses) {
    bool conflicts = (is_write || earlier.is_write) && overlap(access, earlier);
    if (conflicts && has_fault("races")) {
      spoil_copies_of(block, stream);
      continue;
    }
    TORCH_CHECK(
        !conflicts || is_before(earlier.time, stream), "strict: ", op,
        is_write ? " writes" : " reads", " on stream ", stream, " what ", earlier.op,
        earlier.is_write ? " writes" : " reads", " on stream ", earlier.time.stream,
        ", with no wait_event or wait_stream between them");
  }
  std::erase_if(block->accesses, [&](const Access& earlier) {
    bool is_same = earlier.time.stream == stream && earlier.begin == begin && earlier.end == end;
    return covers(state.host, earlier.time) || (is_same && is_write >= earlier.is_write);
  });
  block->accesses.push_back(std::move(access));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    return make_block(size ? poisoned_memory(size) : nullptr, size, current_device, "");
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(host_pointer(target), host_pointer(source), size);
  }
  bool initialized() override { return state.is_initialized; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, Stream stream) override {
    Lock lock(state.mutex);
    if (Block* block = find_block(pointer.get())) block->recorded_streams.insert(number_of(stream));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    Lock lock(state.mutex);
    return state.stats[device];
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    Lock lock(state.mutex);
    state.stats[device].allocated_bytes[0].reset_accumulated();
  }
  void resetPeakStats(DeviceIndex device) override {
    Lock lock(state.mutex);
    state.stats[device].allocated_bytes[0].reset_peak();
  }
};

DeviceAllocator& device_allocator = *new DeviceAllocator;

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr resized = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    device_allocator.copy_data(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

// Pinned memory

const PinnedRange* find_pinned(const void* pointer, size_t size = 1) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  auto after = state.pinned.upper_bound(address);
  if (after == state.pinned.begin()) return nullptr;
  auto& [start, range] = *std::prev(after);
  return address + size <= start + range.size ? &range : nullptr;
}

bool is_pinned(const void* pointer, size_t size = 1) {
  Lock lock(state.mutex);
  return find_pinned(pointer, size);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    initialize();
    if (!size) return {nullptr, Device(c10::kCPU)};
    report("pin", "allocate", size);
    auto memory = poisoned_memory(size);
    Lock lock(state.mutex);
    state.pinned[reinterpret_cast<uintptr_t>(memory.get())] = {size, memory};
    return {memory.get(), memory.get(), release, Device(c10::kCPU)};
  }
  // A pending copy keeps the memory, as CUDA's caching host allocator does.
  static void release(void* pointer) {
    Lock lock(state.mutex);
    state.pinned.erase(reinterpret_cast<uintptr_t>(pointer));
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
};

// Generators

// As CUDA's, its state is a seed and an offset, and its numbers are not the CPU's.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(DeviceIndex index)
      : GeneratorImpl(Device(STRICT, index), c10::DispatchKeySet(DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { words = {seed, 0}; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t current_seed() const override { return words[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof words, "RNG state is wrong size");
    memcpy(words.data(), bytes.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof words}, at::kByte);
    memcpy(bytes.data_ptr(), words.data(), sizeof words);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->words = words;
    return clone;
  }
  // Returns the CPU generator from which one op draws.
  at::Generator next() {
    Lock lock(mutex_);
    words[1] += 4;
    // SplitMix64, since the CPU's generator uses only the low half of its seed.
    uint64_t mixed = words[0] * 0xD1342543DE82EF95 + words[1] * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return at::detail::createCPUGenerator(mixed ^ (mixed >> 31));
  }
  std::array<uint64_t, 2> words = {c10::default_rng_seed_val, 0};
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int i = 0; i < MAX_DEVICES; i++) made->push_back(at::make_generator<Generator>(i));
    return made;
  }();
  return generators->at(index < 0 ? current_device : index);
}

// What torch asks of an accelerator

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return STRICT; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {STRICT, current_device}; }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {STRICT, std::exchange(current_device, index_of(device))};
  }
  Stream getStream(Device device) const override {
    DeviceIndex index = index_of(device);
    return Stream(Stream::UNSAFE, Device(STRICT, index), current_streams[index]);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, Device(STRICT, index_of(device)));
  }
  Stream getNewStream(Device device, int) const override {
    initialize();
    DeviceIndex index = index_of(device);
    Lock lock(state.mutex);
    state.streams[state.next_stream].device = index;
    return Stream(Stream::UNSAFE, Device(STRICT, index), state.next_stream++);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    auto before = std::exchange(current_streams[stream.device_index()], stream.id());
    return Stream(Stream::UNSAFE, stream.device(), before);
  }
  bool queryStream(const Stream& stream) const override {
    std::unique_lock lock(state.mutex);
    StreamState& polled = state.streams[number_of(stream)];
    lock.unlock();
    return poll(polled, "Stream.query");
  }
  void synchronizeStream(const Stream& stream) const override {
    wait_for_stream(number_of(stream), "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex device) const override {
    wait_for_device(device < 0 ? current_device : device, "synchronize");
  }
  void record(void** event, const Stream& stream, DeviceIndex device, c10::EventFlag)
      const override {
    TORCH_CHECK(
        device < 0 || device == stream.device_index(), "Event device index ", int(device),
        " does not match recording stream's device index ", int(stream.device_index()));
    if (!*event) *event = new Event;
    Lock lock(state.mutex);
    const Clock& clock = state.streams[number_of(stream)].clock;
    *static_cast<Event*>(*event) = {clock, 0, std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(state.mutex);
    if (event) join(state.streams[number_of(stream)].clock, static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    return !event || poll(*static_cast<Event*>(event), "Event.query");
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    report("wait", "Event.synchronize");
    Lock lock(state.mutex);
    finish(static_cast<Event*>(event)->clock);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return state.is_initialized; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(DeviceIndex index) const override { exchangeDevice(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    return std::exchange(current_device, index_of({STRICT, index}));
  }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  Device getDeviceFromPtr(void* pointer) const override {
    Lock lock(state.mutex);
    Block* block = find_block(pointer);
    TORCH_CHECK(block, "strict: not a device pointer");
    return {STRICT, block->device};
  }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// Ops

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

// Returns a tensor like `like`, on that storage.
Tensor view_of(const c10::Storage& storage, const Tensor& like) {
  auto key = storage.device_type() == STRICT ? DispatchKey::PrivateUse1 : DispatchKey::CPU;
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

c10::Storage host_storage(const c10::Storage& storage) {
  auto* memory = new std::shared_ptr<void>;
  {
    Lock lock(state.mutex);
    if (Block* block = find_block(storage.data())) *memory = block->memory;
  }
  auto release = [](void* context) { delete static_cast<std::shared_ptr<void>*>(context); };
  c10::DataPtr pointer(host_pointer(storage.data()), memory, release, Device(c10::kCPU));
  return {{}, storage.nbytes(), std::move(pointer), c10::GetCPUAllocator(), true};
}

Tensor host_alias(const Tensor& tensor) { return view_of(host_storage(tensor.storage()), tensor); }

// Takes over the memory that a CPU kernel has allocated.
c10::DataPtr adopt(const c10::Storage& storage, DeviceIndex device, const std::string& op) {
  std::shared_ptr<void> memory(storage.mutable_data(), [storage](void*) {});
  return make_block(std::move(memory), storage.nbytes(), device, op);
}

// Replaces each defined tensor in an argument or a result.
IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& element : value.toListRef()) mapped.push_back(map_tensors(element, function));
  return mapped;
}

// Keeps the ops inside a CPU kernel from autograd and autocast.
struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

// For views and other ops that only touch metadata, which is alike on every device.
void run_unchanged(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// One call of a CPU kernel on aliases of device tensors.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : op_(op), schema_(op.schema()), name_(schema_.name()), stack_(stack),
        first_(stack.size() - schema_.arguments().size()) {}

  void run() {
    find_device();
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      stack_[first_ + i] = to_host(schema_.arguments()[i], stack_[first_ + i]);
    }
    if (waits_ || has_data_dependent_result()) wait_for_stream(current_stream(device_), name_);
    {
      BelowAutograd below;
      run_unchanged(op_, &stack_);
    }
    for (auto& [alias, tensor] : written_) follow_resize(alias, tensor);
    for (size_t i = first_; i < stack_.size(); i++) {
      stack_[i] = map_tensors(stack_[i], [&](const Tensor& result) { return to_device(result); });
    }
  }

 private:
  void find_device() {
    for (size_t i = first_; i < stack_.size(); i++) {
      if (stack_[i].isDevice()) device_ = index_of(stack_[i].toDevice());
      map_tensors(stack_[i], [&](const Tensor& tensor) {
        if (device_ < 0 && is_on_device(tensor)) device_ = tensor.device().index();
        return tensor;
      });
    }
    TORCH_CHECK(device_ >= 0, "Expected a 'cpu' device type for generator but found 'strict'");
  }

  bool has_data_dependent_result() const {
    // Only a mask makes its shape depend on the data.
    if (name_ == "aten::index") return false;
    if (name_ == "aten::repeat_interleave") return stack_.back().isNone();
    return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
  }

  IValue to_host(const c10::Argument& argument, const IValue& value) {
    if (value.isDevice()) return Device(c10::kCPU);
    if (argument.name() == "generator") {
      at::Generator generator = value.isNone() ? default_generator(device_) : value.toGenerator();
      TORCH_CHECK(
          generator.device().type() == STRICT,
          "Expected a 'strict' device type for generator but found '", generator.device(), "'");
      return generator.get<Generator>()->next();
    }
    bool is_write = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = value.isOptionalTensorList() && argument.name() == "indices";
    return map_tensors(value, [&](const Tensor& tensor) {
      if (is_index && tensor.is_cpu()) {
        report("to_device", "pageable", tensor.nbytes());
        waits_ = true;
        return tensor;
      }
      if (tensor.is_cpu() && !tensor.dim() && !is_write && value.isTensor()) return tensor;
      TORCH_CHECK(
          tensor.device() == Device(STRICT, device_),
          "Expected all tensors to be on the same device, but found at least two devices, strict:",
          int(device_), " and ", tensor.device(), "! (argument ", argument.name(), " of ", name_,
          ")");
      waits_ |= is_index && tensor.scalar_type() == at::kBool && !is_masked_fill();
      note_access(tensor, is_write, name_);
      Tensor alias = view_of(counterpart(tensor.storage()), tensor);
      if (is_write) written_.emplace_back(alias, tensor);
      return alias;
    });
  }

  // `tensor[mask] = number` needs no count of the mask.
  bool is_masked_fill() const {
    if (name_ != "aten::_index_put_impl_" || stack_[first_ + 3].toBool()) return false;
    const Tensor& value = stack_[first_ + 2].toTensor();
    return value.is_cpu() && value.numel() == 1;
  }

  // Returns the host's storage for the device's, or the other way round.
  c10::Storage counterpart(const c10::Storage& storage) {
    for (auto& [host, device] : storages_) {
      if (storage.is_alias_of(host)) return device;
      if (storage.is_alias_of(device)) return host;
    }
    if (storage.device_type() == STRICT) {
      return storages_.emplace_back(host_storage(storage), storage).first;
    }
    c10::Storage adopted(
        {}, storage.nbytes(), adopt(storage, device_, name_), &device_allocator, true);
    return storages_.emplace_back(storage, adopted).second;
  }

  // A kernel may resize its `out` argument.
  void follow_resize(const Tensor& alias, const Tensor& tensor) {
    if (alias.storage().data() != host_pointer(tensor.storage().data())) {
      tensor.storage().set_data_ptr_noswap(adopt(alias.storage(), device_, name_));
      tensor.storage().set_nbytes(alias.storage().nbytes());
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
          alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [alias, tensor] : written_) {
      if (result.is_same(alias)) return tensor;
    }
    if (result._is_zerotensor()) return to_device(result.new_zeros(result.sizes()));
    return view_of(counterpart(result.storage()), result);
  }

  const OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string& name_;
  Stack& stack_;
  size_t first_;
  DeviceIndex device_ = -1;
  bool waits_ = false;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void run_on_cpu(const OperatorHandle& op, Stack* stack) { Call(op, *stack).run(); }

// Copies

// CUDA copies through a pageable temporary unless the host's side is one run of bytes.
bool is_direct(const Tensor& host, const Tensor& device) {
  if (host.numel() != device.numel()) return false;
  bool is_alike = host.is_non_overlapping_and_dense() && host.strides() == device.strides();
  return (host.is_contiguous() || is_alike) && is_pinned(host.const_data_ptr(), host.nbytes());
}

// Returns the bytes that the stream will find in pinned memory, and whether a copy puts them there.
std::pair<std::string, bool> order_after_copies(
    char* host, size_t size, int64_t stream, bool is_to_host) {
  std::string bytes(host, is_to_host ? 0 : size);
  bool is_rewritten = false;
  for (auto next = state.copies.begin(); next != state.copies.end();) {
    auto copy = next++;
    char* begin = std::max(host, copy->host);
    char* end = std::min(host + size, copy->host + copy->bytes.size());
    if (begin >= end || (!is_to_host && !copy->is_to_host)) continue;
    TORCH_CHECK(
        is_before(copy->time, stream), "strict: copies on streams ", stream, " and ",
        copy->time.stream, " use the same pinned memory, with no wait between them");
    if (!is_to_host) {
      memcpy(bytes.data() + (begin - host), copy->bytes.data() + (begin - copy->host), end - begin);
      is_rewritten = true;
    } else if (!copy->is_to_host) {
      check_source(*copy);
      state.copies.erase(copy);
    }
  }
  return {std::move(bytes), is_rewritten};
}

void copy_late(const Tensor& host, const Tensor& device, bool is_to_host) {
  int64_t stream = current_stream(device.device().index());
  char* pointer = static_cast<char*>(host.data_ptr());
  size_t size = host.nbytes();
  Tensor staged = at::detail::empty_strided_cpu(host.sizes(), host.strides(), host.scalar_type());
  if (is_to_host) staged.copy_(host_alias(device));
  {
    Lock lock(state.mutex);
    auto [bytes, is_rewritten] = order_after_copies(pointer, size, stream, is_to_host);
    if (is_to_host) {
      bytes.assign(static_cast<char*>(staged.data_ptr()), size);
      memset(pointer, POISON, size);
    } else {
      memcpy(staged.data_ptr(), bytes.data(), size);
    }
    if (!is_rewritten) {
      auto memory = find_pinned(pointer)->memory;
      const Block* block = find_block(device.storage().data());
      state.copies.push_back(
          {next_time(stream), is_to_host, pointer, std::move(bytes), memory, block});
    }
  }
  if (!is_to_host) host_alias(device).copy_(staged);
}

void order_streams(DeviceIndex first, DeviceIndex then) {
  Lock lock(state.mutex);
  join(state.streams[current_stream(then)].clock, state.streams[current_stream(first)].clock);
}

void copy_on_device(const Tensor& target, const Tensor& source) {
  // Between two devices, CUDA orders the copy on both current streams.
  order_streams(target.device().index(), source.device().index());
  note_access(source, false, "aten::copy_");
  order_streams(source.device().index(), target.device().index());
  note_access(target, true, "aten::copy_");
  host_alias(target).copy_(host_alias(source));
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  BelowAutograd below;
  if (source._is_zerotensor()) return target.zero_();
  if (is_on_device(target) && is_on_device(source)) {
    copy_on_device(target, source);
    return target;
  }
  bool is_to_host = is_on_device(source);
  const Tensor& host = is_to_host ? target : source;
  const Tensor& device = is_to_host ? source : target;
  if (target.numel()) {
    note_access(device, !is_to_host, "aten::copy_");
    bool is_pinned = is_direct(host, device);
    report(is_to_host ? "to_host" : "to_device", is_pinned ? "pinned" : "pageable", host.nbytes());
    if (non_blocking && is_pinned) {
      copy_late(host, device, is_to_host);
      return target;
    }
    const char* what = is_to_host ? "copy to the host" : "copy to the device";
    wait_for_stream(current_stream(device.device().index()), what);
  }
  if (is_to_host) return target.copy_(host_alias(source));
  host_alias(target).copy_(source);
  return target;
}

// Allocation

Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  initialize();
  c10::DeviceGuard guard(device.value_or(Device(STRICT)));
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(
      size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<Device> device, std::optional<bool> pin_memory,
    std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  initialize();
  c10::DeviceGuard guard(device.value_or(Device(STRICT)));
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(
      size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

// The CPU's kernel would grow the storage through its pointer.
void resize(const OperatorHandle& op, Stack* stack) {
  const Tensor& tensor = (*stack)[stack->size() - 3].toTensor();
  auto sizes = (*stack)[stack->size() - 2].toIntVector();
  size_t needed =
      at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  if (tensor.sizes() != sizes && needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
  run_unchanged(op, stack);
}

Tensor& set_empty(Tensor& tensor) { return tensor.set_(tensor.new_empty({0})); }

void record_stream(Tensor& tensor, Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// `parameter.data = ...` may move it between the host and a GPU, and torch lists those by name.
bool may_share_data(const Tensor& tensor, const Tensor& other) {
  auto is_dense = [](const Tensor& own) {
    return own.layout() == at::kStrided && (own.is_cpu() || is_on_device(own));
  };
  return is_dense(tensor) && is_dense(other);
}

// Autocast, with CUDA's policies

enum Policy { LOWER_PRECISION, FLOAT32, FLOAT32_UNLESS_GIVEN, PROMOTE };

template <Policy policy>
void autocast(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::AutocastPrivateUse1);
  const auto& arguments = op.schema().arguments();
  IValue* values = stack->data() + stack->size() - arguments.size();
  bool is_lower = policy == LOWER_PRECISION || policy == PROMOTE;
  bool is_given = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    is_given |= arguments[i].name() == "dtype" && !values[i].isNone();
    map_tensors(values[i], [&](const Tensor& tensor) {
      if (policy == PROMOTE && is_on_device(tensor)) is_lower &= tensor.scalar_type() != at::kFloat;
      return tensor;
    });
  }
  auto dtype = is_lower ? at::autocast::get_autocast_dtype(STRICT) : at::kFloat;
  for (size_t i = 0; i < arguments.size() && !(policy == FLOAT32_UNLESS_GIVEN && is_given); i++) {
    values[i] = map_tensors(values[i], [&](const Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, STRICT);
    });
  }
  op.callBoxed(stack);
}

// Registration

template <void (*function)(const OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  library("_", DispatchKey::PrivateUse1).fallback(boxed<run_on_cpu>());
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("set_", set_empty);
  aten.impl("record_stream", record_stream);
  aten.impl("_has_compatible_shallow_copy_type", may_share_data);
  library("aten", DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", may_share_data);
  aten.impl("resize_", boxed<resize>());
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset",
        "set_.source_Tensor"}) {
    aten.impl(name, boxed<run_unchanged>());
  }
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) {
    aten.impl(name, boxed<run_on_cpu>());
  }
  // A composite kernel would come before the fallback, and round otherwise than the CPU's own.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || name.getNamespace() != "aten") continue;
    auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool is_composite = has(DispatchKey::CompositeExplicitAutograd) ||
        has(DispatchKey::CompositeExplicitAutogradNonFunctional);
    if (is_composite && has(DispatchKey::CPU) && !has(DispatchKey::PrivateUse1)) {
      aten.impl(c10::toString(name).c_str(), boxed<run_on_cpu>());
    }
  }
  auto& own = *new torch::Library(torch::Library::DEF, "strict", {}, __FILE__, __LINE__);
  own.def("host_alias(Tensor tensor) -> Tensor");
  own.def("note_access(Tensor tensor, bool is_write, str op) -> ()");
  own.def("default_generator(int index) -> Generator?", [](int64_t index) {
    return default_generator(index);
  });
  torch::Library& kernels = library("strict", DispatchKey::PrivateUse1);
  kernels.impl("host_alias", host_alias);
  kernels.impl("note_access", note_access);
}

}  // namespace

// Called through ctypes.
extern "C" {

void strict_install() {
  c10::impl::registerDeviceGuard(STRICT, new Guard);
  c10::SetAllocator(STRICT, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Until then torch calls no memory pinned.
  at::globalContext().lazyInitDevice(STRICT);
  register_kernels();
  pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); }, [] {
    state.is_bad_fork = state.is_initialized;
    state.listener = nullptr;
    state.mutex.unlock();
  });
}

void strict_autocast(const char* op, int policy) {
  static torch::Library& aten = library("aten", DispatchKey::AutocastPrivateUse1);
  if (policy == LOWER_PRECISION) aten.impl(op, boxed<autocast<LOWER_PRECISION>>());
  if (policy == FLOAT32) aten.impl(op, boxed<autocast<FLOAT32>>());
  if (policy == FLOAT32_UNLESS_GIVEN) aten.impl(op, boxed<autocast<FLOAT32_UNLESS_GIVEN>>());
  if (policy == PROMOTE) aten.impl(op, boxed<autocast<PROMOTE>>());
}

void strict_listen(void (*listener)(const char*, const char*, int64_t)) {
  state.listener = listener;
}

int strict_device_count() { return device_count(); }
int strict_is_initialized() { return state.is_initialized; }
int strict_is_bad_fork() { return state.is_bad_fork; }

// These two return CUDA's error codes.
int strict_host_register(uintptr_t pointer, size_t size) {
  if (!pointer || !size) return 1;
  if (has_fault("registration")) return 2;
  report("pin", "register", size);
  Lock lock(state.mutex);
  auto next = state.pinned.lower_bound(pointer);
  bool reaches_next = next != state.pinned.end() && next->first < pointer + size;
  if (reaches_next || find_pinned(reinterpret_cast<void*>(pointer))) return 712;
  state.is_initialized = true;
  state.pinned[pointer] = {size, nullptr};
  return 0;
}

int strict_host_unregister(uintptr_t pointer) {
  try {
    wait_for_device(-1, "cudaHostUnregister");
  } catch (const c10::Error& error) {
    fprintf(stderr, "%s\n", error.what_without_backtrace());
    return 999;
  }
  Lock lock(state.mutex);
  return state.pinned.erase(pointer) ? 0 : 713;
}

}  // extern "C"
