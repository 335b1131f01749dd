#include "ascend_simulator/acl/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "ascend_simulator/acl/entry.h"
#include "ascend_simulator/acl/graph.h"
#include "ascend_simulator/acl/stream.h"
#include "ascend_simulator/core/thread_pool.h"
#include "ascend_simulator/core/transfer_model.h"

namespace ascend_simulator {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kBytesPerThread = 256 << 10;

struct Block {
  char* data = nullptr;
  size_t size = 0;
  const Device* device = nullptr;  // Null for the host's memory, which is on record only if pinned.
};

// What a card takes from its memory for a request.
size_t Footprint(size_t size) { return (size + 31) / 32 * 32 + 32; }

class Heap {
 public:
  void* Allocate(const Device* device, size_t size) {
    std::lock_guard lock(mutex_);
    size_t& used = used_[device];
    const size_t capacity = size_t{1 << 30} * machine.chip.load()->memory_gib;
    Require(!device || (size <= capacity && used + Footprint(size) <= capacity),
            ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory: ", size, " bytes wanted, with ", used,
            " of ", capacity, " in use");

    const bool huge = size >= kHugePageBytes;
    void* data = nullptr;
    Require(size <= host_capacity_ && total_used_ + size <= host_capacity_ &&
                posix_memalign(&data, huge ? kHugePageBytes : kAlignment, size) == 0,
            ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory: the host cannot simulate ", size,
            " bytes more than the ", total_used_, " in use");
    if (huge) madvise(data, size, MADV_HUGEPAGE);

    blocks_[reinterpret_cast<uintptr_t>(data)] = {static_cast<char*>(data), size, device};
    used += Footprint(size);
    total_used_ += size;
    return data;
  }

  void Free(void* data, bool is_on_device) {
    std::unique_lock lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<uintptr_t>(data));
    Require(found != blocks_.end() && (found->second.device != nullptr) == is_on_device,
            ACL_ERROR_RT_PARAM_INVALID, data, " is not a live allocation");
    const Block block = blocks_.extract(found).mapped();
    used_[block.device] -= Footprint(block.size);
    total_used_ -= block.size;
    lock.unlock();
    Forget({data, block.size});
    std::free(data);
  }

  Block Find(uintptr_t address) {
    std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return {};
    const auto& [begin, block] = *--after;
    return address - begin < block.size ? block : Block{};
  }

 private:
  // Beyond this, an allocation would succeed and the kernel later kill the process.
  const size_t host_capacity_ = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 10 * 9;

  std::mutex mutex_;
  std::map<uintptr_t, Block> blocks_;
  std::map<const Device*, size_t> used_;
  size_t total_used_ = 0;
};

Heap& heap = *new Heap;

template <typename Body>
void InChunks(size_t size, Body body) {
  if (size < 2 * kBytesPerThread) return body(0, size);
  const size_t chunk = std::max(kBytesPerThread, size / kHugePageBytes / 16 * kHugePageBytes);
  ParallelFor((size + chunk - 1) / chunk,
              [&](size_t index) { body(index * chunk, std::min(chunk, size - index * chunk)); });
}

void Fill(void* data, int value, size_t size) {
  InChunks(size, [&](size_t offset, size_t count) {
    std::memset(static_cast<char*>(data) + offset, value, count);
  });
}

void RequireRoom(size_t room, Range range, const char* what, int code) {
  Require(range.size <= room, code, what, " takes ", range.size,
          " bytes, but its allocation ends after ", room);
}

// The device that holds all of `range`, or null if it starts in the host's memory.
const Device* Locate(Range range, const char* what) {
  Require(range.data, ACL_ERROR_RT_PARAM_INVALID, what, " is null");
  const Block block = heap.Find(range.begin());
  if (block.data)
    RequireRoom(block.data + block.size - static_cast<const char*>(range.data), range, what,
                ACL_ERROR_RT_PARAM_INVALID);
  return block.device;
}

bool IsOnRecord(const void* address) {
  return heap.Find(reinterpret_cast<uintptr_t>(address)).data;
}

struct Transfer {
  void* destination;
  size_t capacity;
  const void* source;
  size_t size;
  aclrtMemcpyKind kind;

  void Check() const {
    Require(size <= capacity, ACL_ERROR_RT_PARAM_INVALID, size, " bytes do not fit in ", capacity);
    const Device* from = Locate({source, size}, "the source");
    const Device* to = Locate({destination, size}, "the destination");
    const aclrtMemcpyKind kinds[2][2] = {{ACL_MEMCPY_HOST_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE},
                                         {ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE}};
    Require(kind == kinds[from != nullptr][to != nullptr], ACL_ERROR_RT_PARAM_INVALID,
            "a copy of kind ", kind, " has a source ", from ? "in" : "outside",
            " and a destination ", to ? "in" : "outside", " live device memory");
    Require(!Range{source, size}.Overlaps({destination, size}), ACL_ERROR_RT_PARAM_INVALID,
            "the source and the destination overlap");
    if (from && to && from != to) {
      Require(from->reaches[to->id()], ACL_ERROR_RT_PARAM_INVALID, "device ", from->id(),
              " has not enabled peer access to device ", to->id());
    }
  }

  void Run() const {
    Check();
    if (machine.checking && IsOnRecord(source)) Touch({source, size}, false, "a copy");
    if (machine.checking && IsOnRecord(destination)) Touch({destination, size}, true, "a copy");
    InChunks(size, [&](size_t offset, size_t count) {
      std::memcpy(static_cast<char*>(destination) + offset,
                  static_cast<const char*>(source) + offset, count);
    });
  }

  bool IsPageable() const { return !IsOnRecord(source) || !IsOnRecord(destination); }

  Route route() const {
    if (kind == ACL_MEMCPY_HOST_TO_DEVICE) return Route::kHostToDevice;
    if (kind == ACL_MEMCPY_DEVICE_TO_HOST) return Route::kDeviceToHost;
    const bool is_local = Locate({source, size}, "") == Locate({destination, size}, "");
    return is_local ? Route::kWithinDevice : Route::kBetweenDevices;
  }
};

void* Allocate(const Device* device, size_t size) {
  Require(size > 0, ACL_ERROR_RT_PARAM_INVALID, "the size is 0");
  Require(!Strikes(InjectedFault::kOutOfMemory), ACL_ERROR_RT_MEMORY_ALLOCATION,
          "out of memory (injected)");
  void* data = heap.Allocate(device, size);
  Poison(data, size);
  return data;
}

bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kAlignment == 0;
}

}  // namespace

Allocation AllocationAt(const Device& device, uintptr_t address) {
  const Block block = heap.Find(address);
  if (block.device != &device) return {};
  return {reinterpret_cast<uintptr_t>(block.data), block.size};
}

void RequireOnDevice(const Device& device, Range range, const char* what, int code) {
  if (range.size == 0) return;
  const Allocation allocation = AllocationAt(device, range.begin());
  Require(allocation.size, code, what, " is not in live memory of device ", device.id());
  RequireRoom(allocation.begin + allocation.size - range.begin(), range, what, code);
}

void Poison(void* data, size_t size) {
  if (machine.checking && size) Fill(data, 0xff, size);
}

ASCEND_EXPORT aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return Enter(kAcl, __func__, [&] {
    const Device& device = CurrentDevice();
    void*& data = Pointee(address);
    data = Allocate(&device, size);
  });
}

ASCEND_EXPORT aclError aclrtFree(void* address) {
  return Enter(kAcl, __func__, [&] { heap.Free(address, true); });
}

ASCEND_EXPORT aclError aclrtMallocHost(void** address, size_t size) {
  return Enter(kAcl, __func__, [&] {
    CurrentDevice();
    void*& data = Pointee(address);
    data = Allocate(nullptr, size);
  });
}

ASCEND_EXPORT aclError aclrtFreeHost(void* address) {
  return Enter(kAcl, __func__, [&] { heap.Free(address, false); });
}

ASCEND_EXPORT aclError aclrtMemcpy(void* destination, size_t capacity, const void* source,
                                   size_t size, aclrtMemcpyKind kind) {
  return Enter(kAcl, __func__, [&] {
    CurrentDevice();
    RequireNoCaptureInForce("a blocking copy");
    if (size == 0) return;
    const Transfer transfer{destination, capacity, source, size, kind};
    if (!machine.checking) return transfer.Run();
    const Moment now = NextHostMoment();
    const Accessor accessor(now);
    transfer.Run();
    Require(accessor.race.empty(), ACL_ERROR_RT_TS_ERROR, accessor.race);
  });
}

ASCEND_EXPORT aclError aclrtMemcpyAsync(void* destination, size_t capacity, const void* source,
                                        size_t size, aclrtMemcpyKind kind, aclrtStream handle) {
  return Enter(kAcl, __func__, [&] {
    const auto stream = Stream::InCurrentContext(handle);
    if (size == 0) return;
    Require(kind != ACL_MEMCPY_HOST_TO_HOST, ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "a stream cannot copy from host to host");
    Require(IsAligned(destination) && IsAligned(source), ACL_ERROR_RT_ADDR_UNALIGNED,
            "both addresses must be aligned to ", kAlignment, " bytes");
    const Transfer transfer{destination, capacity, source, size, kind};
    transfer.Check();
    Require(Locate({source, size}, "the source") == &stream->device ||
                Locate({destination, size}, "the destination") == &stream->device,
            ACL_ERROR_RT_PARAM_INVALID, "neither address is on the stream's device");
    Require(kind != ACL_MEMCPY_DEVICE_TO_DEVICE ||
                Locate({source, size}, "the source") ==
                    Locate({destination, size}, "the destination") ||
                !Strikes(InjectedFault::kPeerCopy),
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the peer cannot reach this memory (injected)");
    const bool is_pageable = kind != ACL_MEMCPY_DEVICE_TO_DEVICE && transfer.IsPageable();
    if (is_pageable) RequireNotCapturing(*stream, "a copy of pageable memory");
    stream->Submit([transfer, is_pageable, &device = stream->device] {
      Require(is_pageable || !transfer.IsPageable(), ACL_ERROR_RT_PARAM_INVALID,
              "a copy is not in live memory");
      transfer.Run();
      if (!Profiling()) return;
      RecordCopy(*machine.chip, device.recent_work, transfer.route(),
                 Accesses::Whole(transfer.source, transfer.size),
                 Accesses::Whole(transfer.destination, transfer.size));
    });
    if (is_pageable) stream->Drain();  // Such a copy returns only when it is done.
  });
}

ASCEND_EXPORT aclError aclrtMemsetAsync(void* address, size_t capacity, int32_t value, size_t size,
                                        aclrtStream handle) {
  return Enter(kAcl, __func__, [&] {
    const auto stream = Stream::InCurrentContext(handle);
    Require(0 < size && size <= capacity, ACL_ERROR_RT_PARAM_INVALID, "cannot set ", size, " of ",
            capacity, " bytes");
    const Device& device = stream->device;
    RequireOnDevice(device, {address, size}, "the memory to set");
    stream->Submit([=, &device] {
      RequireOnDevice(device, {address, size}, "the memory to set");
      Touch({address, size}, true, "a memset");
      Fill(address, value, size);
      RecordMemset(*machine.chip, size);
    });
  });
}

}  // namespace ascend_simulator
