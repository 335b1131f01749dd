#include "ascend_simulator/core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace ascend_simulator {
namespace {

// Long enough to bridge the gap between two launches of one program, which a sleep and a wake-up
// would cost too; short enough to leave an idle machine idle.
constexpr std::chrono::microseconds kSpinTime{50};

template <typename Predicate>
void SpinBriefly(Predicate done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!done() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();  // The thread that we wait for may want this very CPU.
  }
}

class Job {
 public:
  Job(std::size_t count, const std::function<void(std::size_t)>& body)
      : count_(count), body_(body) {}

  // Returns once every index has been claimed by some thread.
  void Work() {
    try {
      for (std::size_t index; (index = next_++) < count_;) body_(index);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void RethrowError() const {
    if (error_) std::rethrow_exception(error_);
  }

  std::atomic<int> helpers{0};  // Workers that are inside Work().

 private:
  const std::size_t count_;
  const std::function<void(std::size_t)>& body_;
  std::atomic<std::size_t> next_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

class Pool {
 public:
  void Run(Job& job) {
    {
      std::lock_guard lock(mutex_);
      for (; threads_ < ThreadCount(); ++threads_) std::thread([this] { Serve(); }).detach();
      open_jobs_.push_back(&job);
      has_jobs_ = true;
    }
    job_opened_.notify_all();
    job.Work();
    Close(job);
    const auto finished = [&] { return job.helpers == 0; };
    SpinBriefly(finished);
    if (finished()) return;
    std::unique_lock lock(mutex_);
    helper_left_.wait(lock, finished);
  }

 private:
  void Serve() {
    for (;;) {
      Job& job = Join();
      job.Work();
      Close(job);
      std::lock_guard lock(mutex_);
      --job.helpers;  // The job may be destroyed from here on.
      helper_left_.notify_all();
    }
  }

  Job& Join() {
    const auto has_jobs = [&] { return has_jobs_.load(); };
    SpinBriefly(has_jobs);
    std::unique_lock lock(mutex_);
    job_opened_.wait(lock, has_jobs);
    Job& job = **std::min_element(open_jobs_.begin(), open_jobs_.end(),
                                  [](Job* a, Job* b) { return a->helpers < b->helpers; });
    ++job.helpers;
    return job;
  }

  void Close(Job& job) {
    std::lock_guard lock(mutex_);
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    has_jobs_ = !open_jobs_.empty();
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable helper_left_;
  int threads_ = 1;  // The caller counts.
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_jobs_{false};
};

// Never destroyed, so that exit does not wait for a kernel. A forked child has none of the
// parent's threads and may inherit a held lock, so it gets a pool of its own.
Pool& ThePool() {
  static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
  return *pool;
}

}  // namespace

int ThreadCount() {
  static const int count = [] {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  }();
  return count;
}

void ParallelFor(std::size_t count, const std::function<void(std::size_t)>& body) {
  Job job(count, body);
  if (count > 1 && ThreadCount() > 1) {
    ThePool().Run(job);
  } else {
    job.Work();
  }
  job.RethrowError();
}

}  // namespace ascend_simulator
