// Who may read a file, so that what is made from private files stays private.
#pragma once

#include <sys/stat.h>

#include <optional>
#include <vector>

#include "support/files.h"

namespace opf {

class Readers {
 public:
  // Whoever the umask allows.
  Readers() = default;
  static Readers OwnerOnly();
  // Those who can read all of `files`. One that is gone counts as private.
  static Readers Of(const std::vector<Path>& files);

  // `mode` without the rights of anyone else, for a file of the group `group`.
  mode_t Restrict(mode_t mode, gid_t group) const;

 private:
  mode_t allowed_ = S_IRWXU | S_IRWXG | S_IRWXO;
  std::optional<gid_t> only_group_;
};

}  // namespace opf
