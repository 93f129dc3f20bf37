// Writing a file so that neither a failure, a signal nor a power cut loses anything.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "support/files.h"
#include "support/held_signals.h"
#include "support/readers.h"

namespace opf {

// It has no name while it is written, so a process that dies leaves nothing, and `path` changes
// only on Commit. Where the file system lacks nameless files, as NFS does, it is .opfuse-N.tmp
// meanwhile: Ctrl-C then waits until that is removed, and the next writer in the folder removes
// what a kill left. So keep one only while writing.
class PendingFile {
 public:
  enum class Durability {
    kSynced,
    kCached,  // A power cut may leave it damaged.
  };

  // It takes the owner and the mode of the file that it replaces, as far as `readers` allows.
  explicit PendingFile(Path path, const Readers& readers = {},
                       Durability durability = Durability::kSynced);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void Append(std::string_view bytes);
  // Reports any failure to write, so that several files can be checked before one is committed.
  void Finish();
  void Commit();
  // In place of Commit: it takes `name`, in the folder of `path`. False if that exists.
  bool CommitAsNew(const Path& name);

  int64_t size() const { return size_; }

 private:
  PendingFile(Path path, Durability durability);
  void Create(mode_t mode);
  void TakeRights(const struct stat& replaced, const Readers& readers) const;
  // False if `name` exists.
  bool Link(const Path& name);
  void Rename(const Path& name);

  Path path_;
  Durability durability_;
  std::optional<HeldSignals> held_;  // While it has a temporary name.
  Path temporary_;
  int descriptor_ = -1;
  int64_t size_ = 0;
  int64_t flushed_ = 0;
  bool is_finished_ = false;
};

void WriteFile(const Path& path, std::string_view bytes, const Readers& readers);

// Fails as writing `path` would, so that a bad path is found before slow work.
void CheckWritable(const Path& path);

}  // namespace opf
