#include "pjrt_plugin/runtime/allocator.h"

#include <algorithm>
#include <cstdio>
#include <string>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// Sixteen classes for each doubling, so at most a sixteenth is wasted.
size_t SizeClass(size_t size) {
  size_t step = 512;
  while (step * 32 <= size) step *= 2;
  return (size + step - 1) / step * step;
}

std::string InMiB(size_t bytes) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f MiB", static_cast<double>(bytes) / kMiB);
  return text;
}

}  // namespace

Allocator::Allocator(Context& context, WorkQueue& queue, size_t limit)
    : context_(context), queue_(queue) {
  stats_.limit = limit;
}

Memory Allocator::Allocate(size_t size, Use use) {
  struct Lease : Block {
    Lease(Allocator& owner, const Block& block, size_t counted)
        : Block(block), owner(owner), counted(counted) {}
    ~Lease() { owner.Release(*this, counted); }
    Allocator& owner;
    size_t counted;
  };

  if (size == 0) return std::make_shared<Block>();
  std::unique_lock lock(mutex_);
  const Block block = Acquire(size, use, lock);
  const size_t counted = use == Use::kWorkspace ? 0 : size;
  stats_.in_use += counted;
  stats_.peak_in_use = std::max(stats_.peak_in_use, stats_.in_use);
  stats_.largest_allocation = std::max(stats_.largest_allocation, size);
  ++stats_.allocations;
  return std::make_shared<Lease>(*this, block, counted);
}

MemoryStats Allocator::stats() const {
  process::ThrowIfForked();
  std::lock_guard lock(mutex_);
  return stats_;
}

Block Allocator::Acquire(size_t size, Use use, std::unique_lock<std::mutex>& lock) {
  if (size > stats_.limit - stats_.in_use) throw OutOfMemory(size);
  const size_t capacity = SizeClass(size);
  Block block;
  if (TakeCached(capacity, use, block)) return block;

  // A program whose shapes keep changing would otherwise fill the device with useless blocks.
  if (stats_.reserved > 3 * stats_.peak_in_use + 256 * kMiB) FreeIdleBlocks();
  if (TakeFromDriver(capacity, block)) return block;

  if (use != Use::kWorkspace) {
    // aclrtFree waits for no stream, so cached blocks can go only once their work has finished.
    const WorkQueue::Ticket ticket = queue_.last_pushed();
    lock.unlock();
    if (!process::wait_interruptibly([&](auto time) { return queue_.WaitFor(ticket, time); })) {
      throw Error(Code::kCancelled, "Interrupted while waiting for device memory");
    }
    lock.lock();
  }
  FreeIdleBlocks();
  if (TakeFromDriver(capacity, block)) return block;
  throw OutOfMemory(size);
}

bool Allocator::TakeCached(size_t capacity, Use use, Block& block) {
  for (auto entry = cache_.lower_bound(capacity); entry != cache_.end(); ++entry) {
    auto& [size_class, blocks] = *entry;
    if (size_class != capacity && use != Use::kArena) break;
    if (blocks.empty()) continue;
    if (use == Use::kResult || use == Use::kArena) {
      block = blocks.back();
      blocks.pop_back();
    } else {
      if (use == Use::kWorkspace && !queue_.HasFinished(blocks.front().busy_until)) break;
      block = blocks.front();
      blocks.pop_front();
    }
    return true;
  }
  return false;
}

bool Allocator::TakeFromDriver(size_t capacity, Block& block) {
  if (capacity > stats_.limit - stats_.reserved) return false;
  context_.Activate();
  void* data = nullptr;
  const aclError status = cann.aclrtMalloc(&data, capacity, ACL_MEM_MALLOC_HUGE_FIRST);
  if (status == kAclOutOfMemory) {
    cann.aclGetRecentErrMsg();  // Clears the message, which would head the next error's.
    return false;
  }
  CheckCann(status, "aclrtMalloc");
  stats_.reserved += capacity;
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
  block = {static_cast<char*>(data), capacity, 0};
  return true;
}

void Allocator::FreeIdleBlocks() {
  context_.Activate();
  for (auto& [capacity, blocks] : cache_) {
    while (!blocks.empty() && queue_.HasFinished(blocks.front().busy_until)) {
      CANN_CALL(aclrtFree, blocks.front().data);
      blocks.pop_front();
      stats_.reserved -= capacity;
    }
  }
}

void Allocator::Release(Block block, size_t counted) {
  if (process::forked) return;
  std::lock_guard lock(mutex_);
  block.busy_until = queue_.last_pushed();
  cache_[block.capacity].push_back(block);
  stats_.in_use -= counted;
}

Error Allocator::OutOfMemory(size_t size) const {
  return Error(Code::kResourceExhausted,
               "Out of memory on npu:" + std::to_string(context_.ordinal()) + " while allocating " +
                   InMiB(size) + ", with " + InMiB(stats_.in_use) + " in use and a limit of " +
                   InMiB(stats_.limit));
}

}  // namespace npu
