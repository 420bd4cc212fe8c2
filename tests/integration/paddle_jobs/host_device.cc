// A custom device for Paddle, "host_dev", whose memory is the host's.
//
// Each stream is a thread, so a collective really is under way after its launch. Its XCCL runs
// over Unix sockets. It has only the two kernels that copy strided tensors. For the rest, Paddle
// falls back on the CPU's. If HOST_DEVICE_LOG names a file, it gets a line for each communicator
// that is made, and for each launch.

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/include/c_kernel_registry.h"

namespace {

constexpr char kName[] = "host_dev";
// Of an element, by its `C_DataType`.
constexpr int64_t kWidths[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};
constexpr size_t kDevices = 4, kIdSize = 64;
thread_local int current_device = 0;
std::atomic<int> busy_queues;

// Jobs are numbered from 1, and end in order.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  size_t Push(std::function<void()> job) {
    std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    if (++pushed_ == done_ + 1) {
      ++busy_queues;
      std::thread([self = shared_from_this()] { self->Work(); }).detach();
    }
    return pushed_;
  }

  size_t Last() {
    std::lock_guard lock(mutex_);
    return pushed_;
  }

  bool HasDone(size_t job) {
    std::lock_guard lock(mutex_);
    return done_ >= job;
  }

  void Await(size_t job) {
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
    } while (done_ < pushed_);
    --busy_queues;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  size_t pushed_ = 0, done_ = 0;
};

void Log(const char* kind, const std::string& communicator, size_t ranks, const char* call) {
  const char* path = std::getenv("HOST_DEVICE_LOG");
  FILE* file = path ? std::fopen(path, "ae") : nullptr;
  if (!file) return;
  const char* thread = gettid() == getpid() ? "MainThread" : "other";
  std::fprintf(file, "%s %s %zu %s %s\n", kind, communicator.c_str(), ranks, call, thread);
  std::fclose(file);
}

struct Span {
  char* data = nullptr;
  size_t size = 0;
};
using Spans = std::vector<Span>;

}  // namespace

struct C_Stream_st {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

struct C_Event_st {
  std::shared_ptr<Queue> queue;
  size_t job = 0;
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
    fold(result, terms.data(), bytes / 4, comm->size, op);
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
  if (stream) stream->queue->Await(stream->queue->Last());
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status CopyOn(C_Device device, C_Stream stream, void* target, const void* source, size_t size) {
  Drain(device, stream);
  return Copy(device, target, source, size);
}

C_Status Allocate(C_Device, void** data, size_t size) {
  return posix_memalign(data, 256, size) ? C_FAILED : C_SUCCESS;
}

C_Status Free(C_Device, void* data, size_t) { return std::free(data), C_SUCCESS; }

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
  it.device_memory_allocate = it.host_memory_allocate = Allocate;
  it.device_memory_deallocate = it.host_memory_deallocate = Free;
  it.memory_copy_h2d = it.memory_copy_d2h = it.memory_copy_d2d = Copy;
  it.async_memory_copy_h2d = it.async_memory_copy_d2h = it.async_memory_copy_d2d = CopyOn;
}

void AddStreams(C_DeviceInterface& it) {
  it.create_stream = [](C_Device, C_Stream* stream) { return *stream = new C_Stream_st, C_SUCCESS; };
  it.destroy_stream = [](C_Device, C_Stream stream) { return delete stream, C_SUCCESS; };
  it.synchronize_stream = Drain;
  it.synchronize_device = [](C_Device) {
    while (busy_queues) usleep(1000);
    return C_SUCCESS;
  };
  it.create_event = [](C_Device, C_Event* event) { return *event = new C_Event_st, C_SUCCESS; };
  it.destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  it.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return *event = {stream->queue, stream->queue->Last()}, C_SUCCESS;
  };
  it.query_event = [](C_Device, C_Event event) {
    return !event->queue || event->queue->HasDone(event->job) ? C_SUCCESS : C_FAILED;
  };
  it.synchronize_event = [](C_Device, C_Event event) {
    if (event->queue) event->queue->Await(event->job);
    return C_SUCCESS;
  };
  it.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    if (event->queue && !event->queue->HasDone(event->job))
      stream->queue->Push([mark = *event] { mark.queue->Await(mark.job); });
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
    return LaunchFold(comm, stream, type, op, comm->Each(data, 4 * count, 0), result, count);
  };
  it.xccl_reduce = [](void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op,
                      size_t root, C_CCLComm comm, C_Stream stream) {
    result = root == comm->rank ? result : nullptr;
    return LaunchFold(comm, stream, type, op, comm->Only(root, data, 4 * count), result, count);
  };
  it.xccl_reduce_scatter = [](void* data, void* result, size_t count, C_DataType type,
                              C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    return LaunchFold(comm, stream, type, op, comm->Each(data, 4 * count, 4 * count), result, count);
  };
  it.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                         C_Stream stream) {
    const size_t bytes = count * SizeOf(type);
    Spans out = comm->Each(data, root == comm->rank ? bytes : 0, 0);
    return Launch(comm, stream, type, out, comm->Only(root, data, bytes));
  };
  it.xccl_all_gather = [](void* data, void* whole, size_t count, C_DataType type, C_CCLComm comm,
                          C_Stream stream) {
    const size_t bytes = count * SizeOf(type);
    return Launch(comm, stream, type, comm->Each(data, bytes, 0), comm->Each(whole, bytes, bytes));
  };
  it.xccl_all_to_all = [](const void** given, const size_t* given_counts, const C_DataType* types,
                          void** taken, const size_t* taken_counts, const C_DataType*, size_t,
                          size_t ranks, C_CCLComm comm, C_Stream stream) {
    Spans out, in;
    for (size_t peer = 0; peer < ranks; ++peer) {
      out.push_back({(char*)given[peer], given_counts[peer] * SizeOf(types[0])});
      in.push_back({(char*)taken[peer], taken_counts[peer] * SizeOf(types[0])});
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
void CopyStrided(PD_DeviceContext*, const PD_Tensor* source, const Numbers&, const Numbers&, int64_t,
                 PD_Tensor* target) {
  PD_Status status;
  const Numbers shape = Along(source, PD_TensorGetDim);
  const Numbers from = Along(source, PD_TensorGetStride), to = Along(target, PD_TensorGetStride);
  const int64_t count = PD_TensorGetElementCount(source, &status);
  const PD_DataType type = PD_TensorGetPDDataType(source, &status);
  const int64_t width = kWidths[type];
  const char* in = (char*)PD_TensorGetDataPointer(source, &status);
  char* out = (char*)PD_TensorGetDataPointer(target, &status);
  for (int64_t element = 0; element < count; ++element) {
    int64_t rest = element, read = 0, written = 0;
    for (size_t dim = shape.size(); dim--; rest /= shape[dim]) {
      read += rest % shape[dim] * from[dim];
      written += rest % shape[dim] * to[dim];
    }
    std::memcpy(out + written * width, in + read * width, width);
  }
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

// Paddle calls these two directly, and reads nothing of their declared arguments.
void AddKernel(const char* name, void* kernel) {
  PD_KernelArgumentType tensor = PD_ARG_TYPE_TENSOR;
  for (auto type : {BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16,
                    COMPLEX64, COMPLEX128})
    PD_RegisterPhiKernel(name, kName, type, ALL_LAYOUT, 1, &tensor, 0, nullptr, 1, &tensor,
                         [](const PD_KernelKey*, PD_Kernel*) {}, [](PD_KernelContext*) {}, kernel);
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(kName);
  params->sub_device_type = const_cast<char*>("v1");
  *params->interface = {sizeof(C_DeviceInterface)};
  AddDevice(*params->interface);
  AddStreams(*params->interface);
  AddCollectives(*params->interface);
  AddKernel("contiguous", (void*)MakeContiguous);
  AddKernel("strided_copy", (void*)CopyStrided);
}
