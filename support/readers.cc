#include "support/readers.h"

namespace opf {

Readers Readers::OwnerOnly() {
  Readers readers;
  readers.allowed_ = S_IRWXU;
  return readers;
}

Readers Readers::Of(const std::vector<Path>& files) {
  Readers readers;
  for (const Path& file : files) {
    struct stat status{};
    if (stat(file.c_str(), &status) != 0) return OwnerOnly();
    if ((status.st_mode & S_IROTH) != 0) continue;
    const bool is_of_another_group = readers.only_group_.value_or(status.st_gid) != status.st_gid;
    if ((status.st_mode & S_IRGRP) == 0 || is_of_another_group) return OwnerOnly();
    readers.allowed_ = S_IRWXU | S_IRWXG;
    readers.only_group_ = status.st_gid;
  }
  return readers;
}

mode_t Readers::Restrict(mode_t mode, gid_t group) const {
  return mode & (only_group_.value_or(group) == group ? allowed_ : S_IRWXU);
}

}  // namespace opf
