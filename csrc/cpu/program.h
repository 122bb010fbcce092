// A model's forward pass, as a flat list of operations that Python recorded once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/ops/tasks.h"
#include "cpu/thread_pool.h"
#include "fork.h"
#include "host.h"

namespace hybridload {

// Memory that is aligned to cache lines, grows on demand and does not keep its contents.
class Buffer {
 public:
  template <class Element = uint8_t>
  Element* reserve(int64_t count) {
    const int64_t lines = (count * sizeof(Element) + 63) / 64;
    if (lines > lines_) {
      memory_.reset(new Line[lines]);
      lines_ = lines;
    }
    return reinterpret_cast<Element*>(memory_.get());
  }
  int64_t bytes() const { return lines_ * sizeof(Line); }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> memory_;
  int64_t lines_ = 0;
};

// Scratch buffers, which an operation may use until it returns.
struct Temporaries {
  Buffer inputs, hidden, partial;
};

// The threads and temporary memory on which programs run, one at a time.
struct Machine : HostThreads, Temporaries {
  Machine(const Kernels& kernels, NumaNodes nodes) : kernels(kernels), pool(std::move(nodes)) {}

  void divide(int count, const std::function<void(int, int)>& body) override {
    std::lock_guard lock(turn);
    pool.run(count, [&](int begin, int end, int) { body(begin, end); });
  }

  // Returns a function from a thread's number to that many bytes of its own.
  auto private_memory(int64_t bytes) {
    const int64_t stride = (bytes + 127) / 128 * 128;
    return [start = per_thread.reserve(stride * pool.size()), stride](int thread) {
      return start + thread * stride;
    };
  }

  const Kernels& kernels;
  ThreadPool pool;
  ForkSafeMutex turn;  // whoever borrows experts has the threads copy them
  Buffer per_thread;
  cpu::Tasks tasks;    // of the job in progress
  Temporaries second;  // for an operation that shares another's jobs
};

// One run of a program over the tokens of some sequences.
struct Pass {
  Machine& machine;
  float* activations;  // [tokens, stride]
  int64_t stride;
  int tokens;
  std::span<const Span> spans = {};
  const int32_t* token_ids = nullptr;
  std::span<const std::span<uint8_t>> states = {};  // each for all sequences
  PageTables page_tables = {};
  float* logits = nullptr;  // [the spans' n_logits, vocabulary]

  // Calls body(span, its first row).
  void each_span(const auto& body) const {
    int row = 0;
    for (const Span& span : spans) {
      body(span, row);
      row += span.tokens;
    }
  }

  // Of each token.
  void list_positions(std::vector<int>& positions) const {
    positions.assign(tokens, 0);
    each_span([&](const Span& span, int row) {
      std::iota(&positions[row], &positions[row] + span.tokens, span.position);
    });
  }

  const Kernels& kernels() const { return machine.kernels; }

  float* at(int token, const Slot& slot, int head = 0) const {
    return activations + token * stride + slot.offset + head * slot.step;
  }

  // Calls body(token) for each token; on all threads if `width` values each make that worthwhile.
  void each_token(int width, const auto& body) const {
    const auto range = [&](int begin, int end, int) {
      for (int token = begin; token < end; ++token) body(token);
    };
    divide(tokens, int64_t{tokens} * width, range);
  }

  // Calls body(token, first column, columns) for runs of whole groups that cover `width` columns of
  // each token. It gives every thread some work even for one token. A column has `depth` values.
  void each_run_of_columns(int width, int depth, const auto& body) const {
    const int groups = (width + kGroup - 1) / kGroup;
    divide(tokens * groups, int64_t{tokens} * width * depth, [&](int begin, int end, int) {
      for (int token = begin / groups; token * groups < end; ++token) {
        const int first = std::max(begin - token * groups, 0) * kGroup;
        body(token, first,
             std::min(width, std::min(end - token * groups, groups) * kGroup) - first);
      }
    });
  }

 private:
  // For fewer values, a barrier would cost more than the other threads save.
  static constexpr int64_t kFewestShared = 16384;

  void divide(int tasks, int64_t values, const auto& body) const {
    values < kFewestShared ? body(0, tasks, 0) : machine.pool.run(tasks, body);
  }
};

using Operation = std::function<void(Pass&)>;

// A list of operations. They keep working data from pass to pass, which the machine's turn guards.
struct Program {
  std::vector<Operation> operations;

  void run(Pass pass) { run(pass, operations); }

  static void run(Pass pass, std::span<Operation> some) {
    std::lock_guard lock(pass.machine.turn);
    const system::ThreadPin pin = pass.machine.pool.pin_caller();
    for (Operation& operation : some) {
      if (pass.tokens > 0) operation(pass);
    }
  }
};

}  // namespace hybridload
