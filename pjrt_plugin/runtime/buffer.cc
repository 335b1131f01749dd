#include "pjrt_plugin/runtime/buffer.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

// Blocking copies, unlike asynchronous ones, take pageable memory at any alignment.
void Transfer(Device& device, void* to, const void* from, size_t size, aclrtMemcpyKind kind) {
  if (size == 0) return;
  device.context.Activate();
  CANN_CALL(aclrtMemcpy, to, size, from, size, kind);
}

void CopyBetween(Device& source, const char* from, Device& target, char* to, size_t size) {
  if (size == 0) return;
  if (Runtime::Get().Connect(source, target)) {
    source.context.Activate();
    CANN_CALL(aclrtMemcpyAsync, to, size, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE,
              source.context.stream());
    return source.context.Synchronize();
  }
  std::vector<char> staging(std::min(size, size_t{16} << 20));
  for (size_t done = 0; done < size; done += staging.size()) {
    const size_t chunk = std::min(staging.size(), size - done);
    Transfer(source, staging.data(), from + done, chunk, ACL_MEMCPY_DEVICE_TO_HOST);
    Transfer(target, to + done, staging.data(), chunk, ACL_MEMCPY_HOST_TO_DEVICE);
  }
}

}  // namespace

std::unique_ptr<Buffer> Buffer::Upload(Device& device, std::shared_ptr<const ArrayType> type,
                                       const HostArray& source) {
  process::ThrowIfForked();
  WorkQueue::ThrowIfInsideWork();
  const size_t size = type->size;
  Memory memory = device.allocator.Allocate(size, Allocator::Use::kUpload);
  char* const data = memory->data;
  const bool is_idle = device.queue.HasFinished(memory->busy_until);

  std::shared_ptr<char[]> staging;
  if (!is_idle) device.queue.WaitForRoom();
  if (!is_idle || !source.is_dense()) {
    staging.reset(new char[size]);
    source.Pack(staging.get());
  }
  Future defined;
  if (is_idle) {  // The copy then overlaps whatever the device is computing.
    const char* dense = staging ? staging.get() : source.data();
    Transfer(device, data, dense, size, ACL_MEMCPY_HOST_TO_DEVICE);
    defined.Set({});
  } else {
    device.queue.Push(
        [&device, data, staging, size, defined] {
          defined.Set(
              Try([&] { Transfer(device, data, staging.get(), size, ACL_MEMCPY_HOST_TO_DEVICE); }));
        },
        size);
    device.queue.Start();
  }
  return std::make_unique<Buffer>(device, std::move(type), std::move(memory), defined);
}

Future Buffer::Download(void* destination) const {
  process::ThrowIfForked();
  Future done;
  // Work that this array is later donated to cannot overtake the copy: it runs either here, under
  // the lock, or at the end of the item that defines the array.
  std::lock_guard lock(mutex_);
  ThrowIfDeleted();
  defined.OnReady([&device = device, memory = memory_, size = type->size, destination,
                   done](const Status& status) {
    done.Set(Try([&] {
      ThrowIfFailed(status);
      Transfer(device, destination, memory->data, size, ACL_MEMCPY_DEVICE_TO_HOST);
    }));
  });
  return done;
}

std::unique_ptr<Buffer> Buffer::CopyTo(Device& target) const {
  Runtime& runtime = Runtime::Get();
  WorkQueue::ThrowIfInsideWork();
  device.queue.WaitForRoom();
  target.queue.WaitForRoom();
  Memory destination = target.allocator.Allocate(type->size, Allocator::Use::kResult);
  Future copied, arrived;
  {
    // ACL events do not cross devices, so the two queues meet on the host. Each waits only for
    // work that was submitted earlier, which rules out a cycle.
    std::lock_guard lock(runtime.submission);
    const Memory source = memory();
    device.queue.Push([&device = device, &target, from = source->data, to = *destination,
                       size = type->size, defined = defined, copied] {
      copied.Set(Try([&] {
        ThrowIfFailed(defined.Wait());
        while (!target.queue.WaitFor(to.busy_until, std::chrono::hours(1))) continue;
        CopyBetween(device, from, target, to.data, size);
      }));
    });
    target.queue.Push([copied, arrived] { arrived.Set(copied.Wait()); });
  }
  device.queue.Start();
  target.queue.Start();
  return std::make_unique<Buffer>(target, type, std::move(destination), arrived);
}

Memory Buffer::memory() const {
  std::lock_guard lock(mutex_);
  ThrowIfDeleted();
  return memory_;
}

void Buffer::Delete() {
  std::lock_guard lock(mutex_);
  memory_ = nullptr;
}

bool Buffer::is_deleted() const {
  std::lock_guard lock(mutex_);
  return memory_ == nullptr;
}

void Buffer::ThrowIfDeleted() const {
  if (memory_ == nullptr) throw Error(Code::kInvalidArgument, "Buffer has been deleted or donated");
}

}  // namespace npu
