#include "frontend/export/data_file.h"

#include <unistd.h>

#include <algorithm>
#include <functional>

#include "support/error.h"
#include "support/parallel.h"

namespace opf {

DataFile::DataFile(const Path& model, std::vector<std::string_view> pieces, const Readers& readers,
                   bool replaces_source)
    : pieces_(std::move(pieces)) {
  for (const std::string_view piece : pieces_) size_ += std::ssize(piece);
  std::string digest;
  // Backups of the source may name the plain one, even if it has been removed since.
  for (int attempt = replaces_source ? 1 : 0; !file_; ++attempt) {
    if (attempt == 1) digest = "." + Digest();
    path_ = absl::StrCat(model.string(), digest, attempt > 1 ? absl::StrCat("-", attempt) : "",
                         ".data");
    if (CanShare(path_, readers)) return;
    if (!exists(symlink_status(path_))) file_.emplace(model, readers);
  }
  for (const std::string_view piece : pieces_) file_->Append(piece);
  file_->Finish();
}

bool DataFile::CanShare(const Path& name, const Readers& readers) const {
  struct stat status{};
  // ONNX refuses links of both kinds.
  if (lstat(name.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink != 1 ||
      status.st_size != size_ || access(name.c_str(), R_OK) != 0 ||
      readers.Restrict(status.st_mode, status.st_gid) != (status.st_mode & ACCESSPERMS)) {
    return false;
  }
  // A little at a time, so that the weights are not in memory twice.
  constexpr int64_t kStepBytes = int64_t{1} << 20;
  const FileReader file(name);
  int64_t offset = 0;
  for (std::string_view piece : pieces_) {
    while (!piece.empty()) {
      const int64_t bytes = std::min(std::ssize(piece), kStepBytes);
      const std::shared_ptr<const void> stored = file.Snapshot(offset, bytes);
      if (!piece.starts_with(std::string_view(static_cast<const char*>(stored.get()), bytes)))
        return false;
      piece.remove_prefix(bytes);
      offset += bytes;
    }
  }
  return true;
}

std::string DataFile::Digest() const {
  const std::hash<std::string_view> hash;
  std::vector<size_t> hashes(pieces_.size());
  ParallelFor(std::ssize(pieces_), [&](int64_t i) { hashes[i] = hash(pieces_[i]); });
  const size_t digest =
      hash({reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(size_t)});
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(digest), absl::kZeroPad8));
}

void DataFile::CommitWith(PendingFile& model) {
  model.Finish();
  const HeldSignals held;
  if (file_ && !file_->CommitAsNew(path_)) throw FileError("write", path_, EEXIST);
  try {
    model.Commit();
  } catch (const Error&) {
    if (file_) unlink(path_.c_str());
    throw;
  }
}

}  // namespace opf
