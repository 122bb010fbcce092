// A model's forward pass, as a flat list of operations that Python recorded once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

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

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> memory_;
  int64_t lines_ = 0;
};

// The threads and temporary memory on which programs run, one at a time.
struct Machine {
  Machine(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  // Returns a function from a thread's number to that many bytes of its own.
  auto private_memory(int64_t bytes) {
    const int64_t stride = (bytes + 127) / 128 * 128;
    return [start = per_thread.reserve(stride * pool.size()), stride](int thread) {
      return start + thread * stride;
    };
  }

  const Kernels& kernels;
  ThreadPool pool;
  std::mutex turn;
  Buffer per_thread, inputs, hidden, partial;  // an operation may use them until it returns
};

// Where a value of shape [heads, width] lies in each token's row of activations.
struct Slot {
  int offset;
  int heads;
  int width;
  int step;  // from one head to the next

  int size() const { return heads * width; }
};

// One run of a program over consecutive tokens of a sequence.
struct Pass {
  Machine& machine;
  float* activations;  // [tokens, stride]
  int64_t stride;
  int tokens;
  int position;  // of the first token
  const int32_t* token_ids;
  std::span<const std::span<uint8_t>> state;  // the sequence's caches
  float* output;                              // [wanted, width of the program's result]
  int wanted;                                 // how many of the last tokens need a result

  const Kernels& kernels() const { return machine.kernels; }

  float* at(int token, const Slot& slot, int head = 0) const {
    return activations + token * stride + slot.offset + head * slot.step;
  }

  // Calls body(token) for each token; on all threads if `width` values each make that worthwhile.
  void each_token(int width, const auto& body) const {
    const auto range = [&](int begin, int end, int) {
      for (int token = begin; token < end; ++token) body(token);
    };
    if (int64_t{tokens} * width < 16384) return range(0, tokens, 0);
    machine.pool.run(tokens, range);
  }
};

using Operation = std::function<void(Pass&)>;

struct Program {
  std::vector<Operation> operations;

  void run(Pass pass) const {
    std::lock_guard lock(pass.machine.turn);
    for (const Operation& operation : operations) {
      if (pass.tokens > 0) operation(pass);
    }
  }
};

}  // namespace hybridload
