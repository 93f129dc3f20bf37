#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "support/error.h"

namespace opf {
namespace {

Error FileError(std::string_view verb, const Path& path, int code = errno) {
  return InvalidInput("cannot ", verb, " ", Quoted(path.string()), ": ",
                      std::generic_category().message(code));
}

}  // namespace

MappedFile MappedFile::Open(const Path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw FileError("read", path);
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) throw FileError("read", path);
  if (S_ISDIR(status.st_mode)) throw FileError("read", path, EISDIR);
  if (!S_ISREG(status.st_mode)) throw InvalidInput(Quoted(path.string()), " is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (memory == MAP_FAILED) throw FileError("map", path);
  return {std::shared_ptr<void>(memory, [size](void* start) { munmap(start, size); }),
          {static_cast<const char*>(memory), size}};
}

PendingFile::PendingFile(Path path) : path_(std::move(path)) {
  // A rename would replace a device or a pipe instead of writing to it.
  std::error_code ignored;
  const auto existing = std::filesystem::status(path_, ignored);
  if (is_directory(existing)) throw FileError("write", path_, EISDIR);
  if (is_other(existing)) throw InvalidInput(Quoted(path_.string()), " is not a regular file");
  temporary_ = path_.parent_path() / absl::StrCat(".opfuse-", std::random_device()(), ".tmp");
  file_ = std::fopen(temporary_.c_str(), "wbxe");
  if (file_ == nullptr) throw FileError("write", path_);
  if (exists(existing)) std::filesystem::permissions(temporary_, existing.permissions(), ignored);
}

PendingFile::~PendingFile() {
  if (file_ != nullptr) std::fclose(file_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void PendingFile::Append(std::string_view bytes) {
  if (bytes.empty()) return;
  if (std::fwrite(bytes.data(), bytes.size(), 1, file_) != 1) throw FileError("write", path_);
  size_ += std::ssize(bytes);
}

void PendingFile::Close() {
  if (file_ != nullptr && std::fclose(std::exchange(file_, nullptr)) != 0) {
    throw FileError("write", path_);
  }
}

void PendingFile::Commit() {
  Close();
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) throw FileError("write", path_);
  temporary_.clear();
}

void WriteFile(const Path& path, std::string_view bytes) {
  PendingFile file(path);
  file.Append(bytes);
  file.Commit();
}

}  // namespace opf
