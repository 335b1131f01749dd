#include "ascend_simulator/core/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ascend_simulator {
namespace {

bool RunsEachIndexOnce(std::size_t count) {
  std::vector<int> visits(count * 3);
  ParallelFor(count,
              [&](std::size_t i) { ParallelFor(3, [&](std::size_t j) { ++visits[3 * i + j]; }); });
  return std::all_of(visits.begin(), visits.end(), [](int n) { return n == 1; });
}

bool ServesSeveralCallers() {
  std::atomic<bool> right{true};
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      for (std::size_t count = 0; count < 200; ++count) {
        if (!RunsEachIndexOnce(count)) right = false;
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  return right;
}

bool RethrowsAndRecovers() {
  try {
    ParallelFor(1000, [](std::size_t i) {
      if (i % 100 == 99) throw std::range_error("expected");
    });
  } catch (const std::range_error&) {
    return RunsEachIndexOnce(1000);
  }
  return false;
}

}  // namespace
}  // namespace ascend_simulator

int main() {
  if (!ascend_simulator::ServesSeveralCallers())
    return std::puts("an index was lost or repeated"), 1;
  if (!ascend_simulator::RethrowsAndRecovers()) return std::puts("an exception was lost"), 1;
}
