#include "cpu/thread_pool.h"

#include <algorithm>
#include <chrono>

namespace hybridload {
namespace {

// Long enough to bridge the return to Python between two tokens.
constexpr std::chrono::microseconds kSpinTime{500};

// Waits for `done` or the deadline. After a few microseconds it offers the core at every turn, in
// case the thread that it waits for needs it.
bool spin_until(const auto& done, std::chrono::steady_clock::duration patience) {
  for (int turn = 0; turn < 200; ++turn) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    if (std::chrono::steady_clock::now() - start > patience) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

// Ranges shrink as the job goes on: long ones stream well from memory, and short ones at the end
// let the threads finish together.
void ThreadPool::share(int count) {
  bounds_.assign(1, 0);
  while (bounds_.back() < count) {
    bounds_.push_back(bounds_.back() + std::max(1, (count - bounds_.back()) / (2 * size())));
  }
  const int ranges = static_cast<int>(bounds_.size()) - 1;
  unfinished_.store(ranges, std::memory_order_relaxed);
  tickets_ = uint64_t(ranges) << 32;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; },
             std::chrono::steady_clock::duration::max());
}

bool ThreadPool::has_work() const {
  const uint64_t tickets = tickets_;
  return uint32_t(tickets) < tickets >> 32;
}

void ThreadPool::work(int thread) {
  int finished = 0;
  for (uint64_t ticket = tickets_++; uint32_t(ticket) < ticket >> 32; ticket = tickets_++) {
    call_(body_, bounds_[uint32_t(ticket)], bounds_[uint32_t(ticket) + 1], thread);
    ++finished;
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const auto called = [&] { return has_work() || stopping_; };
  while (!stopping_) {
    if (!spin_until(called, kSpinTime)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // Any wake-up ends the sleep: even if that job is already over, the next one is near.
      if (!called()) wake_.wait(lock);
      --sleepers_;
    }
    work(thread);
  }
}

}  // namespace hybridload
