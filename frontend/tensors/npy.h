// NumPy's .npy and .npz files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "frontend/tensors/zip_archive.h"
#include "ir/tensor/tensor.h"
#include "support/files.h"

namespace opf {

class PendingFile;

bool IsNpy(std::string_view bytes);
Tensor ReadNpy(const Path& path);
// NumPy has no bf16, so such a tensor is written as fp32.
void WriteNpy(const Tensor& tensor, PendingFile& file);

// What numpy.savez or numpy.savez_compressed wrote.
class NpzFile {
 public:
  explicit NpzFile(const Path& path);

  std::vector<std::string> names() const;
  Tensor Read(const std::string& name) const;

 private:
  Path path_;
  FileBytes file_;
  std::map<std::string, ZipMember> arrays_;
};

}  // namespace opf
