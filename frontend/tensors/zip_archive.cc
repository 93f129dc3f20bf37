// The offsets are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
#include "frontend/tensors/zip_archive.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int kStoredMethod = 0;
constexpr int kDeflatedMethod = 8;

Error DamagedArchive() { return InvalidInput("the archive is truncated or damaged"); }

// Bytes of an archive, whose every read is checked.
struct ZipRecord {
  std::string_view bytes;

  ZipRecord Part(uint64_t offset, uint64_t size) const {
    if (offset > bytes.size() || size > bytes.size() - offset) throw DamagedArchive();
    return {bytes.substr(offset, size)};
  }
  ZipRecord RecordAt(uint64_t offset, std::string_view signature) const {
    if (Part(offset, signature.size()).bytes != signature) throw DamagedArchive();
    return {bytes.substr(offset)};
  }
  uint64_t Number(uint64_t offset, size_t width) const {
    uint64_t number = 0;
    std::memcpy(&number, Part(offset, width).bytes.data(), width);
    return number;
  }
};

// The number of members, and the offset of the first one's entry.
std::pair<uint64_t, uint64_t> FindZipDirectory(const ZipRecord& archive) {
  constexpr uint64_t kLocatorBytes = 20;
  constexpr std::string_view kEnd = "PK\5\6";
  constexpr size_t kEndBytes = 22;
  const size_t offset =
      archive.bytes.rfind(kEnd, std::max(archive.bytes.size(), kEndBytes) - kEndBytes);
  const ZipRecord end = archive.RecordAt(offset, kEnd);
  if (offset < kLocatorBytes || archive.Part(offset - kLocatorBytes, 4).bytes != "PK\6\7")
    return {end.Number(10, 2), end.Number(16, 4)};
  const ZipRecord wide_end =
      archive.RecordAt(archive.Number(offset - kLocatorBytes + 8, 8), "PK\6\6");
  return {wide_end.Number(32, 8), wide_end.Number(48, 8)};
}

// A field of an entry that has all bits set is in its ZIP64 extra field.
void WidenZipFields(const ZipRecord& extra, std::initializer_list<uint64_t*> fields) {
  for (uint64_t at = 0; at + 4 <= extra.bytes.size(); at += 4 + extra.Number(at + 2, 2)) {
    if (extra.Number(at, 2) != 1) continue;
    for (uint64_t next = at + 4; uint64_t* field : fields) {
      if (*field != std::numeric_limits<uint32_t>::max()) continue;
      *field = extra.Number(next, 8);
      next += 8;
    }
  }
}

void Inflate(std::string_view packed, std::string& contents) {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const absl::Cleanup ender = [&stream] { inflateEnd(&stream); };
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
  stream.next_out = reinterpret_cast<Bytef*>(contents.data());
  constexpr uint64_t kMostPerCall = std::numeric_limits<uInt>::max();
  int status = Z_OK;
  while (status == Z_OK) {
    stream.avail_in = std::min(packed.size() - stream.total_in, kMostPerCall);
    stream.avail_out = std::min(contents.size() - stream.total_out, kMostPerCall);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  if (status != Z_STREAM_END || stream.total_out != contents.size()) throw DamagedArchive();
}

}  // namespace

std::string_view ZipMember::Unpack(std::string& buffer) const {
  std::string_view contents = packed;
  if (method == kDeflatedMethod) {
    constexpr uint64_t kBestRatio = 1032;
    if (size / kBestRatio > packed.size()) throw DamagedArchive();
    buffer.resize(size);
    Inflate(packed, buffer);
    contents = buffer;
  } else if (method != kStoredMethod) {
    throw Unsupported("it has the compression method ", method, ", which NumPy does not write");
  }
  if (crc32_z(0, reinterpret_cast<const Bytef*>(contents.data()), contents.size()) != checksum)
    throw DamagedArchive();
  return contents;
}

std::vector<ZipMember> ListZipArchive(std::string_view bytes) {
  const ZipRecord archive{bytes};
  auto [count, next] = FindZipDirectory(archive);
  std::vector<ZipMember> members;
  while (members.size() < count) {
    const ZipRecord entry = archive.RecordAt(next, "PK\1\2");
    if ((entry.Number(8, 2) & 1) != 0) throw Unsupported("the archive is encrypted");
    const std::string_view name = entry.Part(46, entry.Number(28, 2)).bytes;
    const ZipRecord extra = entry.Part(46 + name.size(), entry.Number(30, 2));
    uint64_t packed_size = entry.Number(20, 4);
    uint64_t size = entry.Number(24, 4);
    uint64_t offset = entry.Number(42, 4);
    WidenZipFields(extra, {&size, &packed_size, &offset});
    const ZipRecord local = archive.RecordAt(offset, "PK\3\4");
    members.push_back(
        {.name = std::string(name),
         .method = static_cast<int>(entry.Number(10, 2)),
         .checksum = static_cast<uint32_t>(entry.Number(16, 4)),
         .size = size,
         .packed = local.Part(30 + local.Number(26, 2) + local.Number(28, 2), packed_size).bytes});
    next += 46 + name.size() + extra.bytes.size() + entry.Number(32, 2);
  }
  return members;
}

}  // namespace opf
