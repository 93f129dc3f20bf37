#include "support/pending_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr std::string_view kTemporaryPrefix = ".opfuse-";
constexpr std::string_view kTemporarySuffix = ".tmp";
// The only way for a process without privileges to name a nameless file.
constexpr const char* kDescriptorFolder = "/proc/self/fd/";

Path TemporaryBeside(const Path& path) {
  return FolderOf(path) / absl::StrCat(kTemporaryPrefix, std::random_device()(), kTemporarySuffix);
}

bool IsTemporaryName(std::string_view name) {
  return absl::ConsumePrefix(&name, kTemporaryPrefix) &&
         absl::ConsumeSuffix(&name, kTemporarySuffix) &&
         std::ranges::all_of(name, absl::ascii_isdigit);
}

// A writer locks its file before the first byte, and the lock ends with the process.
void RemoveIfAbandoned(const Path& file) {
  constexpr time_t kLongestUnlockedSeconds = 600;
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  struct stat status{};
  if (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) &&
      (status.st_size > 0 || status.st_mtime < std::time(nullptr) - kLongestUnlockedSeconds) &&
      flock(descriptor, LOCK_SH | LOCK_NB) == 0) {
    unlink(file.c_str());
  }
  close(descriptor);
}

void RemoveAbandonedFiles(const Path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error)) {
    if (IsTemporaryName(next->path().filename().native())) RemoveIfAbandoned(next->path());
  }
}

// Returns an errno. A folder that cannot be listed, or whose file system has no such call, is none.
int SyncFolder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return errno == EACCES ? 0 : errno;
  const int code = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
  close(descriptor);
  return code;
}

std::optional<struct stat> StatusOfReplaced(const Path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    if (errno == ENAMETOOLONG || path.empty()) throw FileError("write", path);
    return std::nullopt;
  }
  if (S_ISDIR(status.st_mode)) throw FileError("write", path, EISDIR);
  // A rename would replace a device or a pipe instead of writing to it.
  if (!S_ISREG(status.st_mode)) throw InvalidInput(Quoted(path.string()), " is not a regular file");
  return status;
}

}  // namespace

PendingFile::PendingFile(Path path, Durability durability)
    : path_(std::move(path)), durability_(durability) {}

// It delegates, so that the destructor runs if it throws.
PendingFile::PendingFile(Path path, const Readers& readers, Durability durability)
    : PendingFile(std::move(path), durability) {
  const std::optional<struct stat> replaced = StatusOfReplaced(path_);
  // A cache has too many files to list for each one, and tidies up by itself.
  if (durability_ == Durability::kSynced) RemoveAbandonedFiles(FolderOf(path_));
  struct stat folder{};
  const bool takes_folders_group =
      stat(FolderOf(path_).c_str(), &folder) == 0 && (folder.st_mode & S_ISGID) != 0;
  Create(replaced ? S_IRUSR | S_IWUSR
                  : readers.Restrict(DEFFILEMODE, takes_folders_group ? folder.st_gid : getegid()));
  if (replaced) TakeRights(*replaced, readers);
}

PendingFile::~PendingFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
  if (descriptor_ >= 0) close(descriptor_);
}

void PendingFile::Create(mode_t mode) {
  if (access(kDescriptorFolder, X_OK) == 0)
    descriptor_ = open(FolderOf(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  if (descriptor_ < 0) {
    held_.emplace();
    const Path name = TemporaryBeside(path_);
    descriptor_ = open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    if (descriptor_ < 0) throw FileError("write", path_);
    temporary_ = name;
  }
  flock(descriptor_, LOCK_EX | LOCK_NB);
}

void PendingFile::TakeRights(const struct stat& replaced, const Readers& readers) const {
  // Only root can give a file away, but its group may still be ours to set.
  const bool has_its_group = fchown(descriptor_, replaced.st_uid, replaced.st_gid) == 0 ||
                             fchown(descriptor_, -1, replaced.st_gid) == 0;
  mode_t mode = readers.Restrict(replaced.st_mode, replaced.st_gid);
  if (!has_its_group && (mode & S_IROTH) == 0) mode &= S_IRWXU;
  // Some file systems have no modes.
  if (fchmod(descriptor_, mode) != 0 && errno != EPERM && errno != EOPNOTSUPP)
    throw FileError("write", path_);
}

void PendingFile::Append(std::string_view bytes) {
  constexpr int64_t kPieceBytes = int64_t{16} << 20;
  while (!bytes.empty()) {
    if (held_ && held_->IsAnyPending()) throw FileError("write", path_, EINTR);
    const int64_t count =
        write(descriptor_, bytes.data(), std::min(std::ssize(bytes), kPieceBytes));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError("write", path_);
    bytes.remove_prefix(count);
    size_ += count;
    if (durability_ == Durability::kCached || size_ - flushed_ < kPieceBytes) continue;
    // The disk then works while we do, and Finish has little to wait for.
    sync_file_range(descriptor_, flushed_, size_ - flushed_, SYNC_FILE_RANGE_WRITE);
    flushed_ = size_;
  }
}

void PendingFile::Finish() {
  if (is_finished_ || durability_ == Durability::kCached) return;
  if (fsync(descriptor_) != 0 && errno != EINVAL) throw FileError("write", path_);
  is_finished_ = true;
}

bool PendingFile::Link(const Path& name) {
  const std::string self =
      temporary_.empty() ? absl::StrCat(kDescriptorFolder, descriptor_) : temporary_.string();
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) return true;
  if (errno == EEXIST) return false;
  if (temporary_.empty()) throw FileError("write", path_);
  // The file system has no links either.
  if (exists(symlink_status(name))) return false;
  Rename(name);
  return true;
}

void PendingFile::Rename(const Path& name) {
  if (std::rename(temporary_.c_str(), name.c_str()) != 0) throw FileError("write", name);
  temporary_.clear();
}

void PendingFile::Commit() {
  Finish();
  if (!temporary_.empty() || !Link(path_)) {
    // A link replaces nothing, so it needs a name to be renamed from.
    if (!held_) held_.emplace();
    while (temporary_.empty()) {
      if (const Path name = TemporaryBeside(path_); Link(name)) temporary_ = name;
    }
    Rename(path_);
  }
  // It is in place, so this is too late to fail.
  if (durability_ == Durability::kSynced) SyncFolder(FolderOf(path_));
}

bool PendingFile::CommitAsNew(const Path& name) {
  Finish();
  if (!Link(name)) return false;
  // ONNX refuses a data file that has two links.
  if (!temporary_.empty()) unlink(std::exchange(temporary_, {}).c_str());
  if (const int code = SyncFolder(FolderOf(name)); code != 0) {
    unlink(name.c_str());
    throw FileError("write", name, code);
  }
  return true;
}

void WriteFile(const Path& path, std::string_view bytes, const Readers& readers) {
  PendingFile file(path, readers);
  file.Append(bytes);
  file.Commit();
}

void CheckWritable(const Path& path) { const PendingFile trial(path); }

}  // namespace opf
