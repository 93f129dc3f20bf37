// Reading files, and writing whole ones.
#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>

namespace opf {

using Path = std::filesystem::path;

class Error;

// "cannot VERB 'PATH': " and the system's words for `code`.
Error FileError(std::string_view verb, const Path& path, int code = errno);

// A copy of a file's bytes. A mapping would follow later writes, and a truncation would end the
// process.
struct FileBytes {
  std::shared_ptr<const void> owner;
  std::string_view bytes;
  Path path;  // Absolute, or empty if they come from memory.

  static FileBytes Read(const Path& path);
};

// An open regular file. A Git LFS pointer is an error, since it stands where the real file should.
class FileReader {
 public:
  // Differs once the file has been written to or replaced.
  using Version = std::tuple<uint64_t, int64_t, int64_t, int64_t>;

  explicit FileReader(Path path);

  int64_t size() const { return std::get<1>(version_); }
  const Version& version() const { return version_; }

  // Aligned for any type.
  std::shared_ptr<const void> Snapshot(int64_t offset, int64_t bytes) const;
  // At most `bytes`, as the file may end sooner.
  std::string Text(int64_t offset, int64_t bytes) const;
  // Enough to tell the format.
  std::string Head() const { return Text(0, 64); }

 private:
  Version CurrentVersion() const;
  void Read(int64_t offset, int64_t bytes, char* to) const;

  Path path_;
  std::shared_ptr<const int> descriptor_;
  Version version_;
};

// Whether a rename to one would replace the other. Links to one file are different entries.
bool IsSameEntry(const Path& first, const Path& second);
// The folder that holds `path`.
Path FolderOf(const Path& path);

// A failure leaves an existing file whole.
void WriteFile(const Path& path, std::string_view bytes);

}  // namespace opf
