// The part of hybridload._native that holds files and memory.
#include "files/bindings.h"

#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <system_error>

#include "files/weight_file.h"

namespace hybridload {
namespace {

// Files that are checked together.
struct FileGroup {
  std::vector<WeightFile*> files;

  int64_t check(std::optional<int64_t> since) const {
    system::GuardedMapping::install_handler();
    int64_t revision = 0;
    for (WeightFile* file : files) {
      revision = std::max(revision, file->check(since.value_or(INT64_MAX)));
    }
    return revision;
  }
};

void translate_read_error(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    const nb::handle python_type(static_cast<PyObject*>(type));
    const nb::object raised = python_type(error.path, error.what());
    raised.attr("path") = error.path;
    raised.attr("reason") = error.what();
    PyErr_SetObject(python_type.ptr(), raised.ptr());
  }
}

// As mmap.madvise.
void advise(const WeightFile& file, int advice, int64_t start, int64_t length) {
  require(start >= 0 && start < file.size() && length >= 0, "the bytes lie outside the file");
  int error = 0;
  {
    const WithoutGil unlocked;
    error = system::advise(file.data() + start, std::min(length, file.size() - start), advice);
  }
  if (!error) return;
  // Not through errno: on Windows, Python has another C library than ours.
  const nb::tuple arguments = nb::make_tuple(error, std::generic_category().message(error));
  PyErr_SetObject(PyExc_OSError, arguments.ptr());
  throw nb::python_error();
}

auto file_status(const std::filesystem::path& path) {
  const std::optional<system::FileStatus> status = system::status_of(path);
  using Fields = std::tuple<uint64_t, uint64_t, int64_t, int64_t, int64_t>;
  if (!status) return std::optional<Fields>();
  const auto [device, inode, size, modified, changed] = *status;
  return std::optional(Fields(device, inode, size, modified, changed));
}

auto reserve(int64_t size) {
  struct Reserved {
    int64_t size;
    uint8_t* memory = system::reserve(size);
    ~Reserved() { system::release(memory, size); }
  };
  require(size >= 0, "the size is negative");
  auto* reserved = new Reserved{std::max<int64_t>(size, 1)};
  const nb::capsule owner(reserved, [](void* own) noexcept { delete static_cast<Reserved*>(own); });
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(reserved->memory, {size_t(size)}, owner);
}

}  // namespace

void bind_files(nb::module_& module) {
  PyObject* read_error = PyErr_NewException("hybridload._native.ReadError", nullptr, nullptr);
  module.attr("ReadError") = nb::handle(read_error);
  nb::register_exception_translator(translate_read_error, read_error);

  module.def("file_status", file_status, "path"_a,
             "Device, inode, size, mtime and ctime, as a WeightFile sees them; None for no file.");
  module.def("reserve", reserve, "size"_a,
             "Zeroed memory that takes RAM only as it is written, and can be freed page by page.");

  nb::class_<WeightFile>(module, "WeightFile")
      .def(nb::init<const std::filesystem::path&>())
      .def_prop_ro("size", &WeightFile::size)
      .def_prop_ro("device", &WeightFile::device)
      .def_prop_ro("inode", &WeightFile::inode)
      .def(
          "bytes",
          [](const WeightFile& file) {
            return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(file.data(),
                                                                      {size_t(file.size())});
          },
          nb::rv_policy::reference_internal)
      .def("version", &WeightFile::version,
           "Inode, size, mtime, ctime and a hash of a few pages; None once it has been touched.")
      .def("madvise", advise)
      .def("sample",
           [](WeightFile& file, const std::vector<int64_t>& offsets) { file.sample(offsets); });

  nb::class_<FileGroup>(module, "FileGroup")
      .def(
          "__init__",
          [](FileGroup* group, nb::tuple files) {
            new (group) FileGroup{nb::cast<std::vector<WeightFile*>>(files)};
          },
          nb::keep_alive<1, 2>())
      .def("check", &FileGroup::check, "since"_a = nb::none());
}

}  // namespace hybridload
