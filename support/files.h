// Reading files without copying them, and writing them so that a failure loses nothing.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

namespace opf {

using Path = std::filesystem::path;

// A file's bytes, read from disk as they are touched.
struct MappedFile {
  std::shared_ptr<const void> owner;
  std::string_view bytes;

  static MappedFile Open(const Path& path);
};

// Written under a temporary name beside `path`, which changes only on Commit.
class PendingFile {
 public:
  explicit PendingFile(Path path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void Append(std::string_view bytes);
  // Reports any failure to write, so that several files can be checked before one is committed.
  void Close();
  void Commit();

  int64_t size() const { return size_; }

 private:
  Path path_;
  Path temporary_;
  std::FILE* file_ = nullptr;
  int64_t size_ = 0;
};

void WriteFile(const Path& path, std::string_view bytes);

}  // namespace opf
