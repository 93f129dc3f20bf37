#include "frontend/tensors/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "frontend/tensors/tensor_proto.h"
#include "ir/eval/evaluator.h"
#include "support/error.h"
#include "support/pending_file.h"

namespace opf {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr auto kCodes = std::to_array<std::pair<std::string_view, DType>>({
    {"f2", DType::kF16},
    {"f4", DType::kF32},
    {"f8", DType::kF64},
    {"i1", DType::kI8},
    {"i2", DType::kI16},
    {"i4", DType::kI32},
    {"i8", DType::kI64},
    {"u1", DType::kU8},
    {"u2", DType::kU16},
    {"u4", DType::kU32},
    {"u8", DType::kU64},
    {"b1", DType::kBool},
});

// The text of one entry of the header's dictionary, from just after its key's colon.
std::string_view Entry(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) throw InvalidInput("its header has no ", key);
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

Ints ParseSizes(std::string_view entry) {
  Ints sizes;
  for (const std::string_view word : absl::StrSplit(entry.substr(0, entry.find(')')),
                                                    absl::ByAnyChar("(, "), absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &sizes.emplace_back()) || sizes.back() < 0) {
      throw InvalidInput("its shape holds ", Quoted(word));
    }
  }
  if (sizes.size() > kMaxRank) throw Unsupported("it has more than ", kMaxRank, " axes");
  return sizes;
}

Tensor Parse(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < 12) throw InvalidInput("not a .npy file");
  const size_t length_width = bytes[kMagic.size()] == 1 ? 2 : 4;
  const size_t start = kMagic.size() + 2 + length_width;
  size_t length = 0;
  std::memcpy(&length, &bytes[start - length_width], length_width);
  if (bytes.size() < start + length) throw InvalidInput("its header is truncated");
  const std::string_view header = bytes.substr(start, length);
  const std::string_view data = bytes.substr(start + length);

  const std::string_view descr = Entry(header, "descr").substr(0, 5);
  const auto* code = std::ranges::find_if(kCodes, [&](const auto& known) {
    return descr.size() == 5 && descr.substr(2, 2) == known.first && descr[4] == descr[0];
  });
  if (code == kCodes.end()) throw InvalidInput("its element type is not a plain number");
  Ints sizes = ParseSizes(Entry(header, "shape"));
  const int64_t expected = ByteSize(code->second, sizes);
  if (std::ssize(data) < expected) {
    throw InvalidInput("it is truncated: ", data.size(), " bytes of data, where ", code->second,
                       ToString(sizes), " needs ", expected);
  }
  Tensor tensor = Tensor::CopyOf(code->second, sizes, data.data());
  if (descr[1] == '>') {
    const int width = ByteWidth(tensor.dtype());
    for (int64_t i = 0; i < expected; i += width) {
      std::reverse(tensor.mutable_data() + i, tensor.mutable_data() + i + width);
    }
  }
  if (!Entry(header, "fortran_order").starts_with("True")) return tensor;
  Ints order = Range(0, std::ssize(sizes));
  std::ranges::reverse(order);
  std::ranges::reverse(sizes);
  return EvaluatePrimitive(Op::kTranspose, attr::Transpose{order}, {tensor.Reshaped(sizes)},
                           tensor.type());
}

}  // namespace

bool IsNpy(std::string_view bytes) { return bytes.starts_with(kMagic); }

Tensor ReadNpy(const Path& path) {
  const FileBytes file = FileBytes::Read(path);
  try {
    return Parse(file.bytes);
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

void WriteNpy(const Tensor& tensor, PendingFile& file) {
  if (tensor.dtype() == DType::kBF16) return WriteNpy(tensor.As(DType::kF32), file);
  const auto* code =
      std::ranges::find(kCodes, tensor.dtype(), [](auto& row) { return row.second; });
  if (code == kCodes.end()) throw Unsupported("a .npy file cannot hold ", tensor.dtype());
  std::string header =
      absl::StrCat("{'descr': '<", code->first, "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : tensor.sizes()) absl::StrAppend(&header, size, ", ");
  header += "), }";
  constexpr int64_t kPreamble = 10;
  header.resize(RoundUp(kPreamble + std::ssize(header) + 1, 64) - kPreamble, ' ');
  header.back() = '\n';
  file.Append(kMagic);
  file.Append(std::string{1, 0, static_cast<char>(header.size() & 0xff),
                          static_cast<char>(header.size() >> 8)});
  file.Append(header);
  file.Append(tensor.view());
}

NpzFile::NpzFile(const Path& path) : path_(path), file_(FileBytes::Read(path)) {
  try {
    if (!IsZipArchive(file_.bytes)) throw InvalidInput("not an .npz file");
    for (const ZipMember& member : ListZipArchive(file_.bytes)) {
      const std::string name(absl::StripSuffix(member.name, ".npy"));
      if (!arrays_.emplace(name, member).second)
        throw InvalidInput("it holds ", Quoted(name), " twice");
    }
  } catch (const Error& error) {
    throw error.Within(Quoted(path_.string()));
  }
}

std::vector<std::string> NpzFile::names() const {
  const auto keys = std::views::keys(arrays_);
  return {keys.begin(), keys.end()};
}

Tensor NpzFile::Read(const std::string& name) const {
  try {
    std::string buffer;
    return Parse(arrays_.at(name).Unpack(buffer));
  } catch (const Error& error) {
    throw error.Within(Quoted(name), " in ", Quoted(path_.string()));
  }
}

}  // namespace opf
