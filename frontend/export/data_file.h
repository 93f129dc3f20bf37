// The file of weights beside a model. Any model may name a data file that exists, such as a backup
// of the one that is replaced, so none is ever changed or removed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/pending_file.h"

namespace opf {

class DataFile {
 public:
  // For the model at `model`, whose name it takes with ".data", unless that holds other bytes or
  // the model replaces its own source. Then a digest of `pieces` comes between the two.
  DataFile(const Path& model, std::vector<std::string_view> pieces, const Readers& readers,
           bool replaces_source);

  const Path& path() const { return path_; }
  int64_t size() const { return size_; }

  // Commits this file and then `model`. Nothing reads it until that last step.
  void CommitWith(PendingFile& model);

 private:
  bool CanShare(const Path& name, const Readers& readers) const;
  std::string Digest() const;

  std::vector<std::string_view> pieces_;
  int64_t size_ = 0;
  Path path_;
  std::optional<PendingFile> file_;  // None if `path_` has these bytes already.
};

}  // namespace opf
