// A custom device for Paddle, "host_dev", which fails where a real one could go wrong.
//
// Its addresses cannot be read by the host, new memory holds 0xFF, and an asynchronous copy reads
// and writes only once something waits for it. `host_device_listen` reports waits and copies.
//
// Each stream is a thread, so a collective really is under way after its launch. Its XCCL runs
// over Unix sockets. Its only kernels copy strided tensors and fill floats. For the rest, Paddle
// falls back on the CPU's, and waits for the stream. If HOST_DEVICE_LOG names a file, it gets a line
// for each communicator that is made, and for each launch.

#include <dlfcn.h>
#include <execinfo.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/include/c_kernel_registry.h"
#include "paddle/phi/capi/include/c_scalar.h"

namespace {

constexpr char kName[] = "host_dev";
// Of an element, by its `C_DataType`.
constexpr int64_t kWidths[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};
constexpr size_t kDevices = 4, kIdSize = 64;
thread_local int current_device = 0;
// No process has memory at an address with this bit.
constexpr uintptr_t kOnDevice = uintptr_t(1) << 62;

// Returns where a device's address really is.
char* Real(const void* address) {
  if (address && !(uintptr_t(address) & kOnDevice)) {
    std::fputs("host_dev was given the host's memory as its own\n", stderr);
    std::abort();
  }
  return (char*)(uintptr_t(address) & ~kOnDevice);
}

using Listener = void (*)(const char* kind, size_t size);
std::atomic<Listener> listener;
// Whether a real device would have been given work since the last wait.
std::atomic<bool> has_work;
std::atomic<size_t> waits;

// Whether Paddle is moving an operation's tensors to the CPU's kernel or back.
bool IsFallingBack() {
  // A look-up goes through all of a library's symbols.
  thread_local std::unordered_map<void*, bool> moves_tensors;
  void* frames[16];
  for (int index = backtrace(frames, 16); index--;) {
    const auto [known, is_new] = moves_tensors.try_emplace(frames[index], false);
    Dl_info info;
    if (is_new && dladdr(frames[index], &info) && info.dli_sname) {
      known->second = std::strstr(info.dli_sname, "TransformData") ||
                      std::strstr(info.dli_sname, "TransDataBackend");
    }
    if (known->second) return true;
  }
  return false;
}

// Leaves out what a device with kernels would not do, and waits that find it idle.
void Report(const char* kind, size_t size = 0) {
  const Listener report = listener;
  if (!report) return;
  if (IsFallingBack()) {
    has_work = true;
  } else if (std::strcmp(kind, "wait") || has_work.exchange(false)) {
    waits += !std::strcmp(kind, "wait");
    report(kind, size);
  }
}

// Jobs are numbered from 1, and end in order. One runs only once it has been released.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  size_t Defer(std::function<void()> job) {
    std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    has_work = true;
    return ++pushed_;
  }

  // For what other ranks wait for.
  void Push(std::function<void()> job) { Release(Defer(std::move(job))); }

  size_t Last() {
    std::lock_guard lock(mutex_);
    return pushed_;
  }

  bool HasDone(size_t job) {
    std::lock_guard lock(mutex_);
    return done_ >= job;
  }

  void Release(size_t job) {
    std::lock_guard lock(mutex_);
    if (job <= released_) return;
    if (released_ == done_) std::thread([self = shared_from_this()] { self->Work(); }).detach();
    released_ = job;
  }

  void Await(size_t job) {
    Release(job);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= job; });
  }

 private:
  void Work() {
    std::unique_lock lock(mutex_);
    do {
      auto job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
      ++done_;
      changed_.notify_all();
    } while (done_ < released_);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  size_t pushed_ = 0, released_ = 0, done_ = 0;
};

void Log(const char* kind, const std::string& communicator, size_t ranks, const char* call) {
  const char* path = std::getenv("HOST_DEVICE_LOG");
  FILE* file = path ? std::fopen(path, "ae") : nullptr;
  if (!file) return;
  const char* thread = gettid() == getpid() ? "MainThread" : "other";
  std::fprintf(file, "%s %s %zu %s %s\n", kind, communicator.c_str(), ranks, call, thread);
  std::fclose(file);
}

std::mutex queues_mutex;
std::vector<std::shared_ptr<Queue>> queues;

std::shared_ptr<Queue> NewQueue() {
  std::lock_guard lock(queues_mutex);
  return queues.emplace_back(std::make_shared<Queue>());
}

std::vector<std::shared_ptr<Queue>> AllQueues() {
  std::lock_guard lock(queues_mutex);
  return queues;
}

struct Span {
  char* data = nullptr;
  size_t size = 0;
};
using Spans = std::vector<Span>;

}  // namespace

struct C_Stream_st {
  std::shared_ptr<Queue> queue = NewQueue();
};

struct C_Event_st {
  std::shared_ptr<Queue> queue;
  size_t job = 0;
  size_t waits_before = waits;
  bool was_queried = false;
};

struct C_CCLComm_st {
  size_t rank, size;
  std::vector<int> sockets;
  std::string id;

  // Every collective is this: a span to each rank, and one from each.
  void Exchange(Spans out, Spans in) {
    if (in[rank].size) std::memmove(in[rank].data, out[rank].data, in[rank].size);
    out[rank].size = in[rank].size = 0;
    for (std::vector<pollfd> polled(size);; poll(polled.data(), size, -1)) {
      bool is_done = true;
      for (size_t peer = 0; peer < size; ++peer) {
        const int fd = sockets[peer], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
        Span &given = out[peer], &taken = in[peer];
        if (given.size) Advance(given, send(fd, given.data, given.size, flags));
        if (taken.size) Advance(taken, recv(fd, taken.data, taken.size, flags));
        const short events = (given.size ? POLLOUT : 0) | (taken.size ? POLLIN : 0);
        polled[peer] = {events ? fd : -1, events, 0};
        is_done &= !events;
      }
      if (is_done) return;
    }
  }

  static void Advance(Span& span, ssize_t moved) {
    if (moved > 0) span = {span.data + moved, span.size - moved};
    // Like a real device, it hangs when a peer has gone.
    while (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) pause();
  }

  Spans Each(const void* data, size_t bytes, size_t step) const {
    Spans spans;
    for (size_t peer = 0; peer < size; ++peer) spans.push_back({(char*)data + peer * step, bytes});
    return spans;
  }

  Spans Only(size_t peer, const void* data, size_t bytes) const {
    Spans spans(size);
    spans[peer] = {(char*)data, bytes};
    return spans;
  }
};

namespace {

// As with a vendor's library, few types are known. 0 for the others.
size_t SizeOf(C_DataType type) { return type == UINT8 ? 1 : type == FLOAT32 || type == INT32 ? 4 : 0; }

// `Wrapping` overflows as `T` does in NumPy.
template <typename T, typename Wrapping>
void Fold(void* result, const void* all_terms, size_t count, size_t ranks, C_CCLReduceOp op) {
  const T* terms = static_cast<const T*>(all_terms);
  for (size_t at = 0; at < count; ++at) {
    T total = terms[at];
    for (size_t rank = 1; rank < ranks; ++rank) {
      const T term = terms[rank * count + at];
      if (op == SUM) total = Wrapping(total) + Wrapping(term);
      if (op == PRODUCT) total = Wrapping(total) * Wrapping(term);
      if ((op == MIN && term < total) || (op == MAX && term > total)) total = term;
    }
    static_cast<T*>(result)[at] = total;
  }
}

C_Status Launch(C_CCLComm comm, C_Stream stream, C_DataType type, Spans out, Spans in) {
  if (!SizeOf(type)) return C_ERROR;
  Log("launch", comm->id, comm->size, "move");
  stream->queue->Push([=] { comm->Exchange(out, in); });
  return C_SUCCESS;
}

// Sends `out`, and folds what all send to this rank into `result`, if there is one.
C_Status LaunchFold(C_CCLComm comm, C_Stream stream, C_DataType type, C_CCLReduceOp op, Spans out,
                    void* result, size_t count) {
  if (SizeOf(type) != 4 || op == AVG) return C_ERROR;
  Log("launch", comm->id, comm->size, "reduce");
  stream->queue->Push([=] {
    const size_t bytes = result ? 4 * count : 0;
    std::vector<char> terms(comm->size * bytes);
    comm->Exchange(out, comm->Each(terms.data(), bytes, bytes));
    auto fold = type == FLOAT32 ? Fold<float, float> : Fold<int32_t, uint32_t>;
    fold(Real(result), terms.data(), bytes / 4, comm->size, op);
  });
  return C_SUCCESS;
}

// In the abstract namespace, which leaves no file.
sockaddr_un AddressOf(const C_CCLRootId* id, size_t rank) {
  sockaddr_un address{AF_UNIX, {}};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s/%zu", (char*)id->data, rank);
  return address;
}

C_Status Connect(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* made) {
  auto* comm = *made = new C_CCLComm_st{rank, size, std::vector<int>(size, -1), (char*)id->data};
  Log("connect", comm->id, size, "-");
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_un address = AddressOf(id, rank);
  if (bind(listener, (sockaddr*)&address, sizeof address) || listen(listener, size)) return C_FAILED;
  for (size_t peer = 0; peer < rank; ++peer) {
    const int fd = comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    address = AddressOf(id, peer);
    while (connect(fd, (sockaddr*)&address, sizeof address)) usleep(1000);
    if (write(fd, &rank, sizeof rank) < 0) return C_FAILED;
  }
  for (size_t later = rank + 1, peer; later < size; ++later) {
    const int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (recv(fd, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) return C_FAILED;
    comm->sockets[peer] = fd;
  }
  close(listener);
  return C_SUCCESS;
}

C_Status Drain(C_Device, C_Stream stream) {
  Report("wait");
  if (stream) stream->queue->Await(stream->queue->Last());
  return C_SUCCESS;
}

C_Status Copy(const char* kind, void* target, const void* source, size_t size) {
  Report(kind, size);
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status CopyOn(C_Stream stream, const char* kind, void* target, const void* source, size_t size) {
  Report(kind, size);
  stream->queue->Defer([=] { std::memmove(target, source, size); });
  return C_SUCCESS;
}

void AddMemory(C_DeviceInterface& it) {
  it.host_memory_allocate = [](C_Device, void** data, size_t size) {
    return posix_memalign(data, 256, size) ? C_FAILED : C_SUCCESS;
  };
  it.host_memory_deallocate = [](C_Device, void* data, size_t) { return std::free(data), C_SUCCESS; };
  it.device_memory_allocate = [](C_Device, void** data, size_t size) {
    if (posix_memalign(data, 256, size)) return C_FAILED;
    std::memset(*data, 0xFF, size);
    return *data = (void*)(uintptr_t(*data) | kOnDevice), C_SUCCESS;
  };
  it.device_memory_deallocate = [](C_Device, void* data, size_t) {
    return std::free(Real(data)), C_SUCCESS;
  };
  it.memory_copy_h2d = [](C_Device, void* target, const void* source, size_t size) {
    return Copy("blocking_to_device", Real(target), source, size);
  };
  it.memory_copy_d2h = [](C_Device, void* target, const void* source, size_t size) {
    return Copy("blocking_to_host", target, Real(source), size);
  };
  it.memory_copy_d2d = [](C_Device, void* target, const void* source, size_t size) {
    return Copy("blocking_within", Real(target), Real(source), size);
  };
  it.async_memory_copy_h2d = [](C_Device, C_Stream on, void* target, const void* source, size_t size) {
    return CopyOn(on, "to_device", Real(target), source, size);
  };
  it.async_memory_copy_d2h = [](C_Device, C_Stream on, void* target, const void* source, size_t size) {
    return CopyOn(on, "to_host", target, Real(source), size);
  };
  it.async_memory_copy_d2d = [](C_Device, C_Stream on, void* target, const void* source, size_t size) {
    return CopyOn(on, "within", Real(target), Real(source), size);
  };
}

void AddDevice(C_DeviceInterface& it) {
  it.set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  it.get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  it.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  it.get_device_list = [](size_t* devices) {
    for (size_t id = 0; id < kDevices; ++id) devices[id] = id;
    return C_SUCCESS;
  };
  it.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t(1) << 30, C_SUCCESS;
  };
  it.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
}

void AddStreams(C_DeviceInterface& it) {
  it.create_stream = [](C_Device, C_Stream* stream) { return *stream = new C_Stream_st, C_SUCCESS; };
  it.destroy_stream = [](C_Device, C_Stream stream) { return delete stream, C_SUCCESS; };
  it.synchronize_stream = Drain;
  it.synchronize_device = [](C_Device) {
    Report("wait");
    for (const auto& queue : AllQueues()) queue->Await(queue->Last());
    return C_SUCCESS;
  };
  it.create_event = [](C_Device, C_Event* event) { return *event = new C_Event_st, C_SUCCESS; };
  it.destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  it.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return *event = {stream->queue, stream->queue->Last()}, C_SUCCESS;
  };
  it.query_event = [](C_Device, C_Event event) {
    Report("query");
    if (!event->queue) return C_SUCCESS;
    // A real device would still be busy, where the CPU's kernels have drained the stream.
    const bool is_early = !std::exchange(event->was_queried, true) && event->waits_before == waits;
    if (!is_early && event->queue->HasDone(event->job)) return C_SUCCESS;
    return event->queue->Release(event->job), C_FAILED;
  };
  it.synchronize_event = [](C_Device, C_Event event) {
    Report("wait");
    if (event->queue) event->queue->Await(event->job);
    return C_SUCCESS;
  };
  it.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    if (event->queue && !event->queue->HasDone(event->job))
      stream->queue->Defer([mark = *event] { mark.queue->Await(mark.job); });
    return C_SUCCESS;
  };
}

void AddCollectives(C_DeviceInterface& it) {
  it.xccl_get_unique_id_size = [](size_t* size) { return *size = kIdSize, C_SUCCESS; };
  it.xccl_get_unique_id = [](C_CCLRootId* id) {
    static std::atomic<int> made;
    std::snprintf((char*)id->data, id->sz, "host_dev/%d/%d", getpid(), ++made);
    return C_SUCCESS;
  };
  it.xccl_comm_init_rank = Connect;
  it.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  it.xccl_group_start = it.xccl_group_end = [] { return C_SUCCESS; };
  it.xccl_all_reduce = [](void* data, void* result, size_t count, C_DataType type,
                          C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    return LaunchFold(comm, stream, type, op, comm->Each(Real(data), 4 * count, 0), result, count);
  };
  it.xccl_reduce = [](void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op,
                      size_t root, C_CCLComm comm, C_Stream stream) {
    result = root == comm->rank ? result : nullptr;
    return LaunchFold(comm, stream, type, op, comm->Only(root, Real(data), 4 * count), result, count);
  };
  it.xccl_reduce_scatter = [](void* data, void* result, size_t count, C_DataType type,
                              C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    return LaunchFold(comm, stream, type, op, comm->Each(Real(data), 4 * count, 4 * count), result, count);
  };
  it.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                         C_Stream stream) {
    const size_t bytes = count * SizeOf(type);
    Spans out = comm->Each(Real(data), root == comm->rank ? bytes : 0, 0);
    return Launch(comm, stream, type, out, comm->Only(root, Real(data), bytes));
  };
  it.xccl_all_gather = [](void* data, void* whole, size_t count, C_DataType type, C_CCLComm comm,
                          C_Stream stream) {
    const size_t bytes = count * SizeOf(type);
    return Launch(comm, stream, type, comm->Each(Real(data), bytes, 0), comm->Each(Real(whole), bytes, bytes));
  };
  it.xccl_all_to_all = [](const void** given, const size_t* given_counts, const C_DataType* types,
                          void** taken, const size_t* taken_counts, const C_DataType*, size_t,
                          size_t ranks, C_CCLComm comm, C_Stream stream) {
    Spans out, in;
    for (size_t peer = 0; peer < ranks; ++peer) {
      out.push_back({Real(given[peer]), given_counts[peer] * SizeOf(types[0])});
      in.push_back({Real(taken[peer]), taken_counts[peer] * SizeOf(types[0])});
    }
    return Launch(comm, stream, types[0], out, in);
  };
}

using Numbers = std::vector<int64_t>;

Numbers Along(const PD_Tensor* tensor, decltype(PD_TensorGetDim)* get) {
  PD_Status status;
  Numbers numbers(PD_TensorGetNumDims(tensor, &status));
  for (size_t dim = 0; dim < numbers.size(); ++dim) numbers[dim] = get(tensor, dim, &status);
  return numbers;
}

// Paddle has given `target` its shape, strides and memory.
void CopyStrided(PD_DeviceContext* context, const PD_Tensor* source, const Numbers&, const Numbers&,
                 int64_t, PD_Tensor* target) {
  PD_Status status;
  const Numbers shape = Along(source, PD_TensorGetDim);
  const Numbers from = Along(source, PD_TensorGetStride), to = Along(target, PD_TensorGetStride);
  const int64_t count = PD_TensorGetElementCount(source, &status);
  const PD_DataType type = PD_TensorGetPDDataType(source, &status);
  const int64_t width = kWidths[type];
  const char* in = Real(PD_TensorGetDataPointer(source, &status));
  char* out = Real(PD_TensorGetDataPointer(target, &status));
  const auto stream = reinterpret_cast<C_Stream>(PD_DeviceContextGetStream(context, &status));
  stream->queue->Defer([=] {
    for (int64_t element = 0; element < count; ++element) {
      int64_t rest = element, read = 0, written = 0;
      for (size_t dim = shape.size(); dim--; rest /= shape[dim]) {
        read += rest % shape[dim] * from[dim];
        written += rest % shape[dim] * to[dim];
      }
      std::memcpy(out + written * width, in + read * width, width);
    }
  });
}

void MakeContiguous(PD_DeviceContext* context, const PD_Tensor* source, PD_Tensor* target) {
  PD_Status status;
  const Numbers shape = Along(source, PD_TensorGetDim);
  Numbers strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
  PD_TensorSetDims(target, shape.size(), shape.data(), &status);
  PD_TensorSetStrides(target, strides.size(), strides.data(), &status);
  PD_TensorSetOffset(target, 0, &status);
  PD_DeviceContextAllocateTensor(context, target, 0, PD_TensorGetPDDataType(source, &status), &status);
  CopyStrided(context, source, shape, strides, 0, target);
}

// To clear a gradient, Paddle would hand the device's memory to the CPU's kernel.
template <typename T, PD_DataType kType>
void Full(PD_DeviceContext* context, const void*, PD_Scalar* value, int, PD_Tensor* target) {
  PD_Status status;
  T* out = (T*)Real(PD_DeviceContextAllocateTensor(context, target, 0, kType, &status));
  const int64_t count = PD_TensorGetElementCount(target, &status);
  const auto stream = reinterpret_cast<C_Stream>(PD_DeviceContextGetStream(context, &status));
  stream->queue->Defer([=, filling = T(PD_ScalarGetFloat64Data(value))] {
    std::fill_n(out, count, filling);
  });
}

template <typename T, PD_DataType kType>
void AddFull() {
  PD_KernelArgumentType tensor = PD_ARG_TYPE_TENSOR;
  PD_RegisterPhiKernel("full", kName, kType, ALL_LAYOUT, 0, nullptr, 0, nullptr, 1, &tensor,
                       [](const PD_KernelKey*, PD_Kernel*) {}, [](PD_KernelContext*) {},
                       (void*)Full<T, kType>);
}

// Paddle calls these two directly, and reads nothing of their declared arguments.
void AddKernel(const char* name, void* kernel) {
  PD_KernelArgumentType tensor = PD_ARG_TYPE_TENSOR;
  for (auto type : {BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16,
                    COMPLEX64, COMPLEX128})
    PD_RegisterPhiKernel(name, kName, type, ALL_LAYOUT, 1, &tensor, 0, nullptr, 1, &tensor,
                         [](const PD_KernelKey*, PD_Kernel*) {}, [](PD_KernelContext*) {}, kernel);
}

}  // namespace

extern "C" void host_device_listen(Listener given) { listener = given; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(kName);
  params->sub_device_type = const_cast<char*>("v1");
  *params->interface = {sizeof(C_DeviceInterface)};
  AddDevice(*params->interface);
  AddMemory(*params->interface);
  AddStreams(*params->interface);
  AddCollectives(*params->interface);
  AddFull<float, FLOAT32>();
  AddFull<double, FLOAT64>();
  AddKernel("contiguous", (void*)MakeContiguous);
  AddKernel("strided_copy", (void*)CopyStrided);
}
