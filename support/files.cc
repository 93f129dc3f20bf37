#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/parallel.h"
#include "support/pending_file.h"
#include "support/private_memory.h"

namespace opf {
namespace {

Error ChangedWhileRead(const Path& path) {
  return InvalidInput(Quoted(path.string()), " changed while it was read");
}

void CloseDescriptor(const int* descriptor) {
  close(*descriptor);
  delete descriptor;
}

}  // namespace

Error FileError(std::string_view verb, const Path& path, int code) {
  return InvalidInput("cannot ", verb, " ", Quoted(path.string()), ": ",
                      std::generic_category().message(code));
}

FileBytes FileBytes::Read(const Path& path) {
  const FileReader file(path);
  std::shared_ptr<const void> memory = file.Snapshot(0, file.size());
  const std::string_view bytes(static_cast<const char*>(memory.get()), file.size());
  return {std::move(memory), bytes, absolute(path)};
}

FileReader::FileReader(Path path) : path_(std::move(path)) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw FileError("read", path_);
  descriptor_ = {new int(descriptor), CloseDescriptor};
  version_ = CurrentVersion();

  constexpr int64_t kMostPointerBytes = 1024;
  if (size() <= kMostPointerBytes && Head().starts_with("version https://git-lfs")) {
    throw InvalidInput(Quoted(path_.string()),
                       " is a Git LFS pointer, not the file; fetch that with `git lfs pull`");
  }
}

FileReader::Version FileReader::CurrentVersion() const {
  struct stat status{};
  if (fstat(*descriptor_, &status) != 0) throw FileError("read", path_);
  if (S_ISDIR(status.st_mode)) throw FileError("read", path_, EISDIR);
  if (!S_ISREG(status.st_mode))
    throw InvalidInput(Quoted(path_.string()), " is not a regular file");
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void FileReader::Read(int64_t offset, int64_t bytes, char* to) const {
  for (int64_t done = 0; done < bytes;) {
    const int64_t count = pread(*descriptor_, to + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) throw FileError("read", path_);
    if (count == 0) throw ChangedWhileRead(path_);
    done += std::max<int64_t>(count, 0);
  }
}

std::string FileReader::Text(int64_t offset, int64_t bytes) const {
  std::string text(std::min(bytes, size() - offset), '\0');
  Read(offset, std::ssize(text), text.data());
  return text;
}

std::shared_ptr<const void> FileReader::Snapshot(int64_t offset, int64_t bytes) const {
  constexpr int64_t kPieceBytes = int64_t{8} << 20;
  std::shared_ptr<void> memory = AllocatePrivateMemory(bytes);
  ParallelFor((bytes + kPieceBytes - 1) / kPieceBytes, [&](int64_t piece) {
    const int64_t first = piece * kPieceBytes;
    Read(offset + first, std::min(kPieceBytes, bytes - first),
         static_cast<char*>(memory.get()) + first);
  });
  if (CurrentVersion() != version_) throw ChangedWhileRead(path_);
  return memory;
}

Path FolderOf(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

bool IsSameEntry(const Path& first, const Path& second) {
  std::error_code absent;
  return first.filename() == second.filename() &&
         equivalent(FolderOf(first), FolderOf(second), absent);
}

void WriteFile(const Path& path, std::string_view bytes) { WriteFile(path, bytes, Readers()); }

}  // namespace opf
