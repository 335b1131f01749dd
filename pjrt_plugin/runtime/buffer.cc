#include "pjrt_plugin/runtime/buffer.h"

#include <algorithm>
#include <vector>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

// Blocking copies take pageable memory at any alignment, and wait for no stream, so they overlap
// the runs in flight.
void Transfer(Device& device, void* to, const void* from, size_t size, aclrtMemcpyKind kind) {
  if (size == 0) return;
  device.context.Activate();
  CANN_CALL(aclrtMemcpy, to, size, from, size, kind);
}

void CopyDirectly(Device& source, const char* from, char* to, size_t size) {
  source.context.Activate();
  const aclrtStream stream = source.transfer_stream.Get();
  Mark("device_put", stream);
  CANN_CALL(aclrtMemcpyAsync, to, size, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
  CANN_CALL(aclrtSynchronizeStream, stream);
}

void CopyBetween(Device& source, const char* from, Device& target, char* to, size_t size) {
  if (size == 0) return;
  if (&source == &target) return CopyDirectly(source, from, to, size);
  if (Runtime::Get().Connect(source, target)) {
    // The vendor's guide sets memory aside for such copies, and does not say that ours will do.
    if (!Try([&] { CopyDirectly(source, from, to, size); })) return;
    Runtime::Get().Separate(source, target);
  }
  std::vector<char> staging(std::min(size, size_t{16} << 20));
  for (size_t done = 0; done < size; done += staging.size()) {
    const size_t chunk = std::min(staging.size(), size - done);
    Transfer(source, staging.data(), from + done, chunk, ACL_MEMCPY_DEVICE_TO_HOST);
    Transfer(target, to + done, staging.data(), chunk, ACL_MEMCPY_HOST_TO_DEVICE);
  }
}

}  // namespace

std::unique_ptr<Buffer> Buffer::Upload(Device& device, Place place,
                                       std::shared_ptr<const ArrayType> type,
                                       const HostArray& source) {
  process::ThrowIfForked();
  WorkQueue::ThrowIfInsideWork();
  const size_t size = type->size;
  Memory memory = device.AllocatorFor(place).Allocate(size, Allocator::Use::kUpload);
  const aclrtMemcpyKind kind = CopyKind(Place::kHost, place);
  const bool is_idle = device.queue.HasFinished(memory->busy_until);

  std::shared_ptr<char[]> staging;
  if (!is_idle) device.queue.WaitForRoom();
  if (!is_idle || !source.is_dense()) {
    staging.reset(new char[size]);
    source.Pack(staging.get());
  }
  Future defined;
  if (is_idle) {
    const char* dense = staging ? staging.get() : source.data();
    Transfer(device, memory->data, dense, size, kind);
    defined.Set({});
  } else {
    device.queue.Push(
        [&device, to = *memory, staging, size, kind, defined] {
          device.queue.WaitFor(to.busy_until);
          defined.Set(Try([&] { Transfer(device, to.data, staging.get(), size, kind); }));
        },
        size);
    device.queue.Start();
  }
  return std::make_unique<Buffer>(device, place, std::move(type), std::move(memory), defined);
}

Future Buffer::Download(void* destination) const {
  process::ThrowIfForked();
  Future done;
  std::unique_lock lock(mutex_);
  ThrowIfDeleted();
  const auto is_over = [](const Future& download) { return download.ready(); };
  downloads_.erase(std::remove_if(downloads_.begin(), downloads_.end(), is_over), downloads_.end());
  downloads_.push_back(done);
  Memory memory = memory_;
  lock.unlock();  // A submission may want it, while holding up every device.

  defined.OnReady([&device = device, memory = std::move(memory), size = type->size,
                   kind = CopyKind(place, Place::kHost), destination, done](const Status& status) {
    done.Set(Try([&] {
      ThrowIfFailed(status);
      Transfer(device, destination, memory->data, size, kind);
    }));
  });
  return done;
}

std::unique_ptr<Buffer> Buffer::CopyTo(Device& target, Place target_place) const {
  Runtime& runtime = Runtime::Get();
  WorkQueue::ThrowIfInsideWork();
  device.queue.WaitForRoom();
  target.queue.WaitForRoom();
  Memory destination =
      target.AllocatorFor(target_place).Allocate(type->size, Allocator::Use::kUpload);
  Future copied, arrived;
  {
    // ACL events do not cross devices, so the two queues meet on the host. Each waits only for
    // work that was submitted earlier, which rules out a cycle.
    std::lock_guard lock(runtime.submission);
    const Memory source = memory();
    device.queue.Push([&device = device, &target, from = source->data, to = *destination,
                       size = type->size, kind = CopyKind(place, target_place), defined = defined,
                       copied] {
      copied.Set(Try([&] {
        ThrowIfFailed(defined.Wait());
        target.queue.WaitFor(to.busy_until);
        if (kind == ACL_MEMCPY_DEVICE_TO_DEVICE)
          return CopyBetween(device, from, target, to.data, size);
        Transfer(kind == ACL_MEMCPY_HOST_TO_DEVICE ? target : device, to.data, from, size, kind);
      }));
    });
    target.queue.Push([copied, arrived] { arrived.Set(copied.Wait()); });
  }
  device.queue.Start();
  target.queue.Start();
  return std::make_unique<Buffer>(target, target_place, type, std::move(destination), arrived);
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

void Buffer::Donate(std::vector<Future>& downloads) {
  std::lock_guard lock(mutex_);
  memory_ = nullptr;
  downloads.insert(downloads.end(), downloads_.begin(), downloads_.end());
}

bool Buffer::is_deleted() const {
  std::lock_guard lock(mutex_);
  return memory_ == nullptr;
}

void Buffer::ThrowIfDeleted() const {
  if (memory_ == nullptr) throw Error(Code::kInvalidArgument, "Buffer has been deleted or donated");
}

}  // namespace npu
