// system.h for Linux and macOS.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <functional>
#include <new>
#include <system_error>

#include "system.h"

namespace hybridload::system {
namespace {

const int64_t kSystemPage = sysconf(_SC_PAGESIZE);

std::atomic<int> open_files{0};
std::atomic<uint32_t> forks{0};
[[maybe_unused]] const int kCountingForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

int64_t nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

FileStatus converted(const struct stat& status) {
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec, changed = status.st_ctimespec;
#else
  const timespec modified = status.st_mtim, changed = status.st_ctim;
#endif
  return {uint64_t(status.st_dev), status.st_ino, status.st_size, nanoseconds(modified),
          nanoseconds(changed)};
}

}  // namespace

bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // older headers lack their names
  return cpu_has_amx() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

uint32_t fork_depth() { return forks; }

std::string last_error() { return std::generic_category().message(errno); }

uint8_t* reserve(int64_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
  return static_cast<uint8_t*>(memory);
}

void wipe_on_fork([[maybe_unused]] uint8_t* memory, [[maybe_unused]] int64_t size) {
#ifdef MADV_WIPEONFORK
  madvise(memory, size, MADV_WIPEONFORK);
#endif
}

void release(uint8_t* memory, int64_t size) { munmap(memory, size); }

int advise(const uint8_t* start, int64_t size, int advice) {
  const int64_t skew = reinterpret_cast<uintptr_t>(start) % kSystemPage;
  return madvise(const_cast<uint8_t*>(start) - skew, size + skew, advice) ? errno : 0;
}

void will_need(const uint8_t* start, int64_t size) { advise(start, size, MADV_WILLNEED); }
void dont_need(const uint8_t* start, int64_t size) { advise(start, size, MADV_DONTNEED); }

void discard(const uint8_t* start, int64_t size) {
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) % kSystemPage;
  const int64_t whole = (size - skipped) / kSystemPage * kSystemPage;
  if (whole <= 0) return;
#ifdef __linux__
  dont_need(start + skipped, whole);
#else  // where that advice keeps the pages' contents
  mmap(const_cast<uint8_t*>(start) + skipped, whole, PROT_READ | PROT_WRITE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
#endif
}

void let_go(const uint8_t* start, int64_t size, [[maybe_unused]] bool evicts) {
#ifdef MADV_COLD
  if (evicts) advise(start, size, MADV_COLD);
#endif
#ifdef MADV_NOHUGEPAGE
  // A fault maps up to a huge page around it, but stops where the mapping's advice changes.
  advise(start, size, MADV_NOHUGEPAGE);
#endif
  dont_need(start, size);
}

#ifdef __linux__
namespace {

using Mask = std::vector<uint64_t>;
constexpr int kMaskBits = 8192, kWordBits = 64;  // Linux has no more CPUs

Mask mask_of(std::span<const int> numbers) {
  Mask mask(kMaskBits / kWordBits);
  for (const unsigned each : numbers) {
    if (each < kMaskBits) mask[each / kWordBits] |= uint64_t{1} << each % kWordBits;
  }
  return mask;
}

bool set_affinity(const Mask& cpus) {
  return syscall(SYS_sched_setaffinity, 0, kMaskBits / 8, cpus.data()) == 0;
}

}  // namespace

ThreadPin::ThreadPin(std::span<const int> cpus) {
  if (cpus.empty()) return;
  Mask allowed = mask_of({}), wanted = mask_of(cpus);
  syscall(SYS_sched_getaffinity, 0, kMaskBits / 8, allowed.data());
  std::ranges::transform(wanted, allowed, wanted.begin(), std::bit_and());
  if (wanted != allowed && set_affinity(wanted)) before_ = std::move(allowed);
}

ThreadPin::~ThreadPin() {
  if (!before_.empty()) set_affinity(before_);
}

void place(uint8_t* memory, int64_t size, std::span<const int> nodes, NodePolicy policy) {
  constexpr long kModes[] = {1, 2, 3};  // MPOL_PREFERRED, MPOL_BIND and MPOL_INTERLEAVE
  int own_mode = 0;
  if (syscall(SYS_get_mempolicy, &own_mode, nullptr, 0l, nullptr, 0l) || own_mode) return;
  syscall(SYS_mbind, memory, size, kModes[static_cast<int>(policy)], mask_of(nodes).data(),
          long{kMaskBits}, 0l);
}
#else
ThreadPin::ThreadPin(std::span<const int>) {}
ThreadPin::~ThreadPin() {}
void place(uint8_t*, int64_t, std::span<const int>, NodePolicy) {}
#endif

std::optional<FileStatus> status_of(const std::filesystem::path& path) {
  struct stat status;
  if (stat(path.c_str(), &status)) return std::nullopt;
  return converted(status);
}

// Without O_NONBLOCK, a pipe that has taken the file's name would never open.
File::File(const std::filesystem::path& path)
    : handle_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  open_files += handle_ >= 0;
}

File::~File() {
  if (handle_ < 0) return;
  close(handle_);
  --open_files;
}

bool File::are_scarce() {
  rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) || rlim_t(open_files) > limit.rlim_cur / 4;
}

std::optional<FileStatus> File::status() const {
  struct stat status;
  if (handle_ < 0 || fstat(handle_, &status)) return std::nullopt;
  return converted(status);
}

void File::bypass_page_cache() const {
#if defined(O_DIRECT)
  fcntl(handle_, F_SETFL, O_DIRECT);
#elif defined(F_NOCACHE)
  fcntl(handle_, F_NOCACHE, 1);
#endif
}

std::optional<int64_t> File::read(int64_t offset, int64_t size, uint8_t* into) const {
  while (true) {
    const ssize_t got = pread(handle_, into, size, offset);
    if (got >= 0) return got;
    if (errno == EINVAL) return std::nullopt;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

PrefetchedPages::PrefetchedPages(const File& file, [[maybe_unused]] const GuardedMapping& mapping,
                                 [[maybe_unused]] std::span<const int64_t> offsets)
    : file_(file) {
#ifdef __linux__
  for (const int64_t offset : offsets) {
    const int64_t page = offset / kSystemPage * kSystemPage;
    unsigned char is_cached = 0;
    mincore(mapping.data() + page, 1, &is_cached);
    if (!(is_cached & 1)) uncached_.push_back(page);
  }
  for (const int64_t page : uncached_)
    posix_fadvise(file_.handle_, page, kSystemPage, POSIX_FADV_WILLNEED);
#endif
}

PrefetchedPages::~PrefetchedPages() {
#ifdef __linux__
  for (const int64_t page : uncached_)
    posix_fadvise(file_.handle_, page, kSystemPage, POSIX_FADV_DONTNEED);
#else
  static_cast<void>(file_);
#endif
}

// The handler may walk these at any moment, so they are reused but never freed.
struct GuardedMapping::Region {
  std::atomic<uint8_t*> start{nullptr};  // null while it is unused
  std::atomic<int64_t> size{0};
  std::atomic<bool> has_holes{false};
  std::atomic<void*> twin{nullptr};  // a second mapping of the file, made before the first hole
  Region *next = nullptr, *next_unused = nullptr;
};

namespace {

using Region = GuardedMapping::Region;

std::atomic<Region*> regions{nullptr};
Region* unused_regions = nullptr;
struct sigaction other_handler;
std::atomic<bool> has_passed_on{false};

Region* take_region() {
  if (unused_regions) return std::exchange(unused_regions, unused_regions->next_unused);
  Region* region = new Region;
  region->next = regions;
  return regions = region;
}

#ifdef __linux__
void make_twin(Region& region) {
  if (region.twin) return;
  void *twin = mremap(region.start, 0, region.size, MREMAP_MAYMOVE), *none = nullptr;
  if (twin != MAP_FAILED && !region.twin.compare_exchange_strong(none, twin)) {
    munmap(twin, region.size);  // another thread has faulted too, and was first
  }
}

void* map_from_twin(const Region& region) {
  if (!region.twin) return MAP_FAILED;
  return mremap(region.twin, 0, region.size, MREMAP_MAYMOVE | MREMAP_FIXED, region.start.load());
}
#else
void make_twin(Region&) {}
void* map_from_twin(const Region&) { return MAP_FAILED; }
#endif

// Up to the end, since a file that was cut short has lost all of that.
bool fill_with_zeros(const uint8_t* address) {
  for (Region* region = regions; region; region = region->next) {
    uint8_t* start = region->start;
    if (!start || address < start || address >= start + region->size) continue;
    make_twin(*region);
    const int64_t kept = (address - start) / kSystemPage * kSystemPage;
    region->has_holes = true;  // before any thread can read a zero
    const void* zeros = mmap(start + kept, region->size - kept, PROT_READ,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    region->has_holes = true;  // and again, if it was mended in between
    return zeros != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int, siginfo_t* info, void*) {
  const int saved_errno = errno;
  const bool is_fault = info->si_code == BUS_ADRERR;
  if (!is_fault || !fill_with_zeros(static_cast<const uint8_t*>(info->si_addr))) {
    // The other handler may hand the signal back, as Python's faulthandler does.
    if (has_passed_on.exchange(true)) {
      signal(SIGBUS, SIG_DFL);
    } else {
      sigaction(SIGBUS, &other_handler, nullptr);
    }
    if (!is_fault) raise(SIGBUS);  // a fault comes again by itself
  }
  errno = saved_errno;
}

}  // namespace

void GuardedMapping::install_handler() {
  struct sigaction current, ours = {};
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) return;
  other_handler = current;
  has_passed_on = false;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, nullptr);
}

GuardedMapping::GuardedMapping(const File& file, int64_t size) {
  install_handler();
  size = std::max<int64_t>(size, 1);  // an empty file has a mapping too
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.handle_, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  region_ = take_region();
  region_->size = size;
  region_->has_holes = false;
  region_->start = static_cast<uint8_t*>(start);
}

GuardedMapping::~GuardedMapping() {
  munmap(region_->start.exchange(nullptr), region_->size);
  if (void* twin = region_->twin.exchange(nullptr)) munmap(twin, region_->size);
  region_->next_unused = std::exchange(unused_regions, region_);
}

uint8_t* GuardedMapping::data() const { return region_->start; }

bool GuardedMapping::has_holes() const { return region_->has_holes; }

bool GuardedMapping::mend(const File& file) {
  region_->has_holes = false;
  const void* mapped =
      !file ? map_from_twin(*region_)
            : mmap(data(), region_->size, PROT_READ, MAP_SHARED | MAP_FIXED, file.handle_, 0);
  if (mapped == MAP_FAILED) region_->has_holes = true;
  return mapped != MAP_FAILED;
}

}  // namespace hybridload::system
