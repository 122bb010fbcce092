// Every call that depends on the operating system: files, mappings, signals, forks, NUMA and the
// CPU's features. system_posix.cpp and system_windows.cpp implement it, and system.cpp has what
// they share. (The GPU's driver has a layer of its own, cuda/device.h.)
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace hybridload::system {

// The instructions that both the CPU and the system support.
struct CpuFeatures {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // BW, DQ and VL
  bool avx512_vnni = false, avx512_bf16 = false;
  bool neon_dot_product = false;
};
CpuFeatures cpu_features();

// Whether the CPU has AMX for int8 and BF16, and the system lets this process use it. The first
// call asks for that permission, which holds for all threads.
bool request_amx();
// The CPU's part of that.
bool cpu_has_amx();

// How many forks lie between this process and the one that loaded the library.
uint32_t fork_depth();

// Destroys something when the calling thread ends.
void keep_until_thread_ends(std::shared_ptr<void>);

// Makes the value of a `thread_local` reference. A `thread_local` object must have no destructor,
// since MinGW runs it after it has freed the object's memory.
template <class Value>
Value& make_for_this_thread() {
  const auto value = std::make_shared<Value>();
  keep_until_thread_ends(value);
  return *value;
}

// Why this thread's latest call failed, in words.
std::string last_error();

// Allocates zeroed memory, in huge pages where possible, that takes RAM only as it is written.
// Windows counts all of it against the sum of RAM and page file. Throws std::bad_alloc.
uint8_t* reserve(int64_t size);
void release(uint8_t* memory, int64_t size);
// Has a forked child find such memory zeroed, on Linux. Otherwise a fork would copy all pages that
// a GPU has pinned, or leave the GPU with the old ones after the parent's next write.
void wipe_on_fork(uint8_t* memory, int64_t size);

// Asks for mapped bytes to be read ahead.
void will_need(const uint8_t* start, int64_t size);
// Takes a mapped file's bytes out of this process's resident memory. They stay readable.
void dont_need(const uint8_t* start, int64_t size);
// The same for mapped bytes that will not be read again: reading their neighbours does not bring
// them back. With `evicts`, they are also the first to leave the system's file cache.
void let_go(const uint8_t* start, int64_t size, bool evicts);
// Frees the pages of private memory that lie wholly within these bytes. They then read as zeros.
void discard(const uint8_t* start, int64_t size);
// Passes on an advice that Python has chosen, by madvise's number. Returns errno, or 0. Windows
// knows two, by Linux's numbers: MADV_WILLNEED and MADV_DONTNEED.
int advise(const uint8_t* start, int64_t size, int advice);

// Keeps the calling thread on those of some CPUs that it may use, if there are any, until its end.
// On Windows, a CPU's number is 64 times its processor group, plus its place in the group.
class ThreadPin {
 public:
  explicit ThreadPin(std::span<const int> cpus);
  ThreadPin(const ThreadPin&) = delete;
  ~ThreadPin();

 private:
  std::vector<uint64_t> before_;  // the affinity, in the system's form; empty if it is unchanged
};

// kPreferred takes another node's memory once none is free. kStrict evicts cached files first, but
// a node that is really full then ends the process. kSpread gives the nodes pages in turn.
enum class NodePolicy { kPreferred, kStrict, kSpread };
// Chooses the NUMA nodes for the pages of `reserve`d memory that have not been written yet. It
// leaves a policy of the user's alone, such as numactl sets, and a container may forbid it.
void place(uint8_t* memory, int64_t size, std::span<const int> nodes, NodePolicy);

// A file's identity, size and times.
struct FileStatus {
  uint64_t device, inode;  // together they identify the file
  int64_t size;
  int64_t modified, changed;  // the times of its bytes and of its inode, in nanoseconds since 1970
};
std::optional<FileStatus> status_of(const std::filesystem::path&);

// A file that is open for reading, or none.
class File {
 public:
  File() = default;
  explicit File(const std::filesystem::path&);  // none, if it cannot be opened
  File(File&& other)
      : handle_(std::exchange(other.handle_, -1)), unbuffered_(other.unbuffered_.exchange(-1)) {}
  File& operator=(File other) {
    std::swap(handle_, other.handle_);
    other.unbuffered_ = unbuffered_.exchange(other.unbuffered_);
    return *this;
  }
  ~File();

  // Whether ours are more than a quarter of the files that the process may have open.
  static bool are_scarce();

  explicit operator bool() const { return handle_ >= 0; }
  std::optional<FileStatus> status() const;
  // Has later reads go straight to the disk, where the file system allows it.
  void bypass_page_cache() const;
  // Reads up to `size` bytes, and returns how many. Returns nothing if the file system refuses a
  // read that bypasses the page cache. Throws std::system_error.
  std::optional<int64_t> read(int64_t offset, int64_t size, uint8_t* into) const;

 private:
  friend class GuardedMapping;
  friend class PrefetchedPages;
  intptr_t handle_ = -1;
  mutable std::atomic<intptr_t> unbuffered_{-1};  // Windows needs a second one to bypass its cache
};

// A read-only mapping of a file that never ends the process with SIGBUS.
//
// That signal comes from a page that the file has lost or that its disk cannot deliver. Our handler
// puts zeros there, so that the kernels run to their end, and whoever ran them then asks
// `has_holes`. Only one thread at a time may make, mend or destroy mappings.
//
// Windows lets nobody cut a mapped file short, and there a mapping never has holes. A disk that
// cannot deliver a page ends the process.
class GuardedMapping {
 public:
  // It does not need the file to stay open. Throws std::system_error.
  GuardedMapping(const File&, int64_t size);
  GuardedMapping(const GuardedMapping&) = delete;
  ~GuardedMapping();

  // Puts our handler before any that has been installed since. Those get the faults of others.
  static void install_handler();

  uint8_t* data() const;
  bool has_holes() const;
  // Maps the file again at the same address. On Linux, that works without an open file too.
  bool mend(const File&);

  struct Region;

 private:
  Region* region_;
};

// Has the disk fetch the pages at some offsets together, and at its end drops those that were not
// cached before. Left in the page cache, they would keep Linux from reading their neighbours into
// huge pages.
class PrefetchedPages {
 public:
  PrefetchedPages(const File&, const GuardedMapping&, std::span<const int64_t> offsets);
  PrefetchedPages(const PrefetchedPages&) = delete;
  ~PrefetchedPages();

 private:
  const File& file_;
  std::vector<int64_t> uncached_;
};

}  // namespace hybridload::system
