#ifndef PJRT_PLUGIN_RUNTIME_ALLOCATOR_H_
#define PJRT_PLUGIN_RUNTIME_ALLOCATOR_H_

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "pjrt_plugin/error.h"
#include "pjrt_plugin/runtime/context.h"
#include "pjrt_plugin/runtime/work_queue.h"

namespace npu {

// Device memory. Work queued up to `busy_until` may still be using it for a previous owner.
struct Block {
  char* data = nullptr;
  size_t capacity = 0;
  WorkQueue::Ticket busy_until = 0;
};

// The memory returns to its allocator when the last reference goes. A reference is needed only
// until the work that uses the block has been queued, because the next owner's work is queued after
// it.
using Memory = std::shared_ptr<const Block>;

struct MemoryStats {
  size_t limit = 0;
  size_t in_use = 0;
  size_t peak_in_use = 0;
  size_t reserved = 0;  // Taken from the driver: in use, cached, or the library's workspace.
  size_t peak_reserved = 0;
  size_t allocations = 0;
  size_t largest_allocation = 0;
};

// Caches blocks by size class, in queue order, so that a repeated step never calls the driver and
// running ahead costs no memory. Each block is one aclrtMalloc: it has the driver's alignment and
// padding, and a small survivor never pins a large region.
class Allocator {
 public:
  enum class Use {
    kResult,     // The most recently freed block of its class, which may still be in the L2 cache.
    kUpload,     // The least recently freed, which is the likeliest to be writable at once.
    kArena,      // Given back as soon as its work is queued, so any larger block will do.
    kWorkspace,  // Needed by the running item, so no queued work may still use it.
  };

  Allocator(Context& context, WorkQueue& queue, size_t limit);

  Memory Allocate(size_t size, Use use);
  MemoryStats stats() const;

 private:
  Block Acquire(size_t size, Use use, std::unique_lock<std::mutex>& lock);
  bool TakeCached(size_t capacity, Use use, Block& block);
  bool TakeFromDriver(size_t capacity, Block& block);
  void FreeIdleBlocks();
  void Release(Block block, size_t counted);
  Error OutOfMemory(size_t size) const;

  Context& context_;
  WorkQueue& queue_;
  mutable std::mutex mutex_;
  std::map<size_t, std::deque<Block>> cache_;  // By capacity, oldest first.
  MemoryStats stats_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_ALLOCATOR_H_
