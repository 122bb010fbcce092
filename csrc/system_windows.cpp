// system.h for Windows 10 and later, built with MinGW.
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

#include "system.h"

namespace hybridload::system {
namespace {

constexpr int64_t kSystemPage = 4096;
constexpr int kCpusInGroup = 64;

// Weights stay as open to others as they are on Linux: they can be read, written, renamed and
// deleted. WeightFile notices a write.
constexpr DWORD kShared = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

// Windows' errors, in UTF-8. std::system_category() has them in the user's code page.
struct WindowsErrors : std::error_category {
  const char* name() const noexcept override { return "Windows"; }
  std::string message(int code) const override {
    wchar_t text[512];
    DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS,
                                  nullptr, code, 0, text, std::size(text), nullptr);
    while (length && std::wstring_view(L". \r\n").find(text[length - 1]) != std::wstring_view::npos)
      --length;
    if (!length) return "Windows error " + std::to_string(code);
    const std::u8string encoded = std::filesystem::path(text, text + length).u8string();
    return {encoded.begin(), encoded.end()};
  }
} const kWindowsErrors;

std::system_error failure() { return {static_cast<int>(GetLastError()), kWindowsErrors}; }

// Our -1 for no file is also Windows' INVALID_HANDLE_VALUE.
HANDLE as_handle(intptr_t number) { return reinterpret_cast<HANDLE>(number); }

struct HandleCloser {
  void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using OwnedHandle = std::unique_ptr<void, HandleCloser>;

// Returns the name with the prefix \\?\, which lifts the limit of 260 characters. After that,
// Windows takes it literally, so it must be absolute, and have neither ".." nor forward slashes.
std::wstring long_name(const std::filesystem::path& path) {
  constexpr DWORD kLongest = 1 << 15;
  std::wstring name(kLongest, 0);
  const DWORD length = GetFullPathNameW(path.c_str(), kLongest, name.data(), nullptr);
  if (length == 0 || length >= kLongest) return path;  // opening it then says what is wrong
  name.resize(length);
  if (name.starts_with(LR"(\\?\)") || name.starts_with(LR"(\\.\)")) return name;
  return name.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + name.substr(1) : LR"(\\?\)" + name;
}

HANDLE open_existing(const std::filesystem::path& path, DWORD access, DWORD flags) {
  const std::wstring name = long_name(path);
  return CreateFileW(name.c_str(), access, kShared, nullptr, OPEN_EXISTING, flags, nullptr);
}

// Windows counts steps of 100 ns since 1601. FAT has no time of change, and gives 0.
int64_t nanoseconds(LARGE_INTEGER time) {
  constexpr int64_t k1970 = 116'444'736'000'000'000;
  return std::clamp<int64_t>(time.QuadPart - k1970, 0, INT64_MAX / 100) * 100;
}

std::optional<FileStatus> status_by_handle(HANDLE file) {
  BY_HANDLE_FILE_INFORMATION info;
  FILE_BASIC_INFO times;
  if (!GetFileInformationByHandle(file, &info) ||
      !GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times)) {
    return std::nullopt;
  }
  const int64_t modified = nanoseconds(times.LastWriteTime);
  return FileStatus{info.dwVolumeSerialNumber,
                    uint64_t{info.nFileIndexHigh} << 32 | info.nFileIndexLow,
                    int64_t{info.nFileSizeHigh} << 32 | info.nFileSizeLow, modified,
                    std::max(modified, nanoseconds(times.ChangeTime))};
}

// Returns how many of these bytes, from the first, belong to one call of VirtualAlloc.
int64_t within_allocation(uint8_t* start, int64_t size) {
  MEMORY_BASIC_INFORMATION region;
  if (!VirtualQuery(start, &region, sizeof region)) return size;
  return std::min<int64_t>(size, region.RegionSize);
}

// Replaces whole pages of one allocation with untouched ones. Returns whether it could.
bool renew(uint8_t* start, int64_t size) {
  if (!VirtualFree(start, size, MEM_DECOMMIT)) return false;
  if (!VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
  return true;
}

}  // namespace

// Windows 11 gives a thread room for the tiles when it first uses them, so nothing is asked for.
bool request_amx() {
  constexpr DWORD64 kTileConfigAndData = 1 << 17 | 1 << 18;
  return cpu_has_amx() && (GetEnabledXStateFeatures() & kTileConfigAndData) == kTileConfigAndData;
}

uint32_t fork_depth() { return 0; }

std::string last_error() { return failure().code().message(); }

// Large pages would need a privilege that users do not have, and could not be committed gradually.
uint8_t* reserve(int64_t size) {
  void* memory = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!memory) throw std::bad_alloc();
  return static_cast<uint8_t*>(memory);
}

void release(uint8_t* memory, int64_t) { VirtualFree(memory, 0, MEM_RELEASE); }

void wipe_on_fork(uint8_t*, int64_t) {}

void will_need(const uint8_t* start, int64_t size) {
  WIN32_MEMORY_RANGE_ENTRY range = {const_cast<uint8_t*>(start), static_cast<SIZE_T>(size)};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

// Unlocking pages that are not locked takes them out of the working set.
void dont_need(const uint8_t* start, int64_t size) {
  VirtualUnlock(const_cast<uint8_t*>(start), size);
}

void let_go(const uint8_t* start, int64_t size, bool) { dont_need(start, size); }

void discard(const uint8_t* start, int64_t size) {
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) % kSystemPage;
  uint8_t* next = const_cast<uint8_t*>(start) + skipped;
  int64_t left = (size - skipped) / kSystemPage * kSystemPage;
  // Asking where an allocation ends walks over all its pages, so that waits for a failure.
  while (left > 0 && !renew(next, left)) {
    const int64_t part = within_allocation(next, left);
    renew(next, part);
    next += part;
    left -= part;
  }
}

int advise(const uint8_t* start, int64_t size, int advice) {
  constexpr int kWillNeed = 3, kDontNeed = 4;
  if (advice != kWillNeed && advice != kDontNeed) return EINVAL;
  (advice == kWillNeed ? will_need : dont_need)(start, size);
  return 0;
}

// A thread can be held within one processor group only. CPUs of several leave it free.
ThreadPin::ThreadPin(std::span<const int> cpus) {
  GROUP_AFFINITY allowed = {}, wanted = {};
  if (cpus.empty() || !GetThreadGroupAffinity(GetCurrentThread(), &allowed)) return;
  wanted.Group = cpus[0] / kCpusInGroup;
  for (const int cpu : cpus) {
    if (cpu / kCpusInGroup != wanted.Group) return;
    wanted.Mask |= KAFFINITY{1} << cpu % kCpusInGroup;
  }
  if (wanted.Group == allowed.Group) wanted.Mask &= allowed.Mask;
  if (wanted.Mask && SetThreadGroupAffinity(GetCurrentThread(), &wanted, nullptr)) {
    before_ = {allowed.Mask, allowed.Group};
  }
}

ThreadPin::~ThreadPin() {
  if (before_.empty()) return;
  const GROUP_AFFINITY allowed = {before_[0], static_cast<WORD>(before_[1]), {}};
  SetThreadGroupAffinity(GetCurrentThread(), &allowed, nullptr);
}

// A node can be chosen only on allocating. Otherwise a page lies on the node that first writes it.
void place(uint8_t*, int64_t, std::span<const int>, NodePolicy) {}

// Without FILE_FLAG_BACKUP_SEMANTICS, a folder cannot be opened.
std::optional<FileStatus> status_of(const std::filesystem::path& path) {
  const HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES, FILE_FLAG_BACKUP_SEMANTICS);
  if (file == INVALID_HANDLE_VALUE) return std::nullopt;
  return status_by_handle(OwnedHandle(file).get());
}

// Without FILE_FLAG_OVERLAPPED, the threads that read through one handle would take turns.
File::File(const std::filesystem::path& path)
    : handle_(reinterpret_cast<intptr_t>(open_existing(path, GENERIC_READ, FILE_FLAG_OVERLAPPED))) {
}

File::~File() {
  for (const intptr_t each : {handle_, unbuffered_.load()}) {
    if (each >= 0) CloseHandle(as_handle(each));
  }
}

bool File::are_scarce() { return false; }  // a process may have 16 million handles

std::optional<FileStatus> File::status() const {
  if (handle_ < 0) return std::nullopt;
  return status_by_handle(as_handle(handle_));
}

void File::bypass_page_cache() const {
  const HANDLE opened = ReOpenFile(as_handle(handle_), GENERIC_READ, kShared,
                                   FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING);
  if (opened == INVALID_HANDLE_VALUE) return;
  intptr_t none = -1;
  if (!unbuffered_.compare_exchange_strong(none, reinterpret_cast<intptr_t>(opened))) {
    CloseHandle(opened);
  }
}

std::optional<int64_t> File::read(int64_t offset, int64_t size, uint8_t* into) const {
  const intptr_t unbuffered = unbuffered_;
  const HANDLE file = as_handle(unbuffered >= 0 ? unbuffered : handle_);
  const OwnedHandle finished(CreateEventW(nullptr, true, false, nullptr));
  if (!finished) throw failure();
  OVERLAPPED request = {};
  request.Offset = static_cast<DWORD>(offset);
  request.OffsetHigh = static_cast<DWORD>(offset >> 32);
  request.hEvent = finished.get();
  DWORD got = 0;
  const bool has_begun =
      ReadFile(file, into, std::min<int64_t>(size, 1 << 30), nullptr, &request) ||
      GetLastError() == ERROR_IO_PENDING;
  if (has_begun && GetOverlappedResult(file, &request, &got, true)) return got;
  if (GetLastError() == ERROR_HANDLE_EOF) return 0;
  if (GetLastError() == ERROR_INVALID_PARAMETER) return std::nullopt;
  throw failure();
}

// There are no huge pages in Windows' file cache for these to stand in the way of.
PrefetchedPages::PrefetchedPages(const File& file, const GuardedMapping&, std::span<const int64_t>)
    : file_(file) {}
PrefetchedPages::~PrefetchedPages() {}

struct GuardedMapping::Region {
  uint8_t* view;  // null for an empty file, which Windows cannot map
};

void GuardedMapping::install_handler() {}

GuardedMapping::GuardedMapping(const File& file, int64_t size) {
  void* view = nullptr;
  if (size > 0) {
    const OwnedHandle section(
        CreateFileMappingW(as_handle(file.handle_), nullptr, PAGE_READONLY, 0, 0, nullptr));
    if (section) view = MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, size);
    if (!view) throw failure();
  }
  region_ = new Region{static_cast<uint8_t*>(view)};
}

GuardedMapping::~GuardedMapping() {
  if (region_->view) UnmapViewOfFile(region_->view);
  delete region_;
}

uint8_t* GuardedMapping::data() const {
  static uint8_t no_bytes;
  return region_->view ? region_->view : &no_bytes;
}

bool GuardedMapping::has_holes() const { return false; }

bool GuardedMapping::mend(const File&) { return true; }

}  // namespace hybridload::system
