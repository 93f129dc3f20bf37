#include "engine/inputs/read_files.h"

#include <algorithm>
#include <iterator>

#include "engine/inputs/samples.h"
#include "frontend/model/own_files.h"
#include "frontend/tensors/tensor_files.h"
#include "support/error.h"

namespace opf {
namespace {

void AddFiles(std::vector<Path> more, std::vector<Path>& files) {
  std::ranges::move(more, std::back_inserter(files));
}

// `run` creates the folders on the way, after which "new/.." leads somewhere.
Path OnceFoldersExist(const Path& output) {
  std::error_code unreachable;
  Path folder;
  for (const Path& step : absolute(FolderOf(output)))
    folder = weakly_canonical(folder / step, unreachable);
  return unreachable ? output : folder / output.filename();
}

}  // namespace

std::vector<Path> FilesRead(const SourceModel& model, const Options& options) {
  std::vector<Path> files = FilesOf(model);
  for (const Path& path : options.protected_paths) AddFiles(InputFilesAt(model, path), files);
  if (!options.samples.empty()) {
    for (const Path& sample : ListSamples(model, options.samples))
      AddFiles(InputFilesAt(model, sample), files);
  }
  AddFiles(OutputFilesAt(model, options.expected.folder), files);
  for (const auto& [name, path] : options.expected.files)
    AddFiles(OutputFilesAt(model, path), files);
  return files;
}

void CheckOutputs(const std::vector<Path>& outputs, const SourceModel& model,
                  const Options& options, const std::optional<Path>& renewed) {
  std::optional<std::vector<Path>> files;
  for (const Path& output : outputs) {
    const Path target = OnceFoldersExist(output);
    std::error_code absent;
    if (!exists(target, absent) || (renewed && IsSameEntry(target, *renewed))) continue;
    if (!files) {
      files = FilesRead(model, options);
      if (const Path& second = options.expected.model; !second.empty())
        AddFiles(FilesOf(*SourceModel::Load(second)), *files);
    }
    const auto is_target = [&](const Path& file) { return equivalent(file, target, absent); };
    if (std::ranges::any_of(FilesOf(model), is_target))
      throw InvalidInput(Quoted(output.string()), " is the model's own file; name another");
    if (const auto file = std::ranges::find_if(*files, is_target); file != files->end()) {
      throw InvalidInput("writing ", Quoted(output.string()), " would replace the input ",
                         Quoted(file->string()), "; name another");
    }
  }
}

}  // namespace opf
