// The members of a ZIP archive, stored or deflated, as NumPy writes them for .npz.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace opf {

struct ZipMember {
  std::string name;
  int method;
  uint32_t checksum;
  uint64_t size;
  std::string_view packed;

  // The contents, checked. They lie in the archive or in `buffer`.
  std::string_view Unpack(std::string& buffer) const;
};

inline bool IsZipArchive(std::string_view bytes) {
  return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6");
}

std::vector<ZipMember> ListZipArchive(std::string_view bytes);

}  // namespace opf
