// The disk cache as a server meets it: full, read-only, shared, and with writers that die.
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <functional>

#include "harness/expect_error.h"
#include "harness/scratch_folder.h"
#include "runtime/cache/artifacts.h"
#include "runtime/cache/disk_cache.h"

namespace opf {
namespace {

class SharedCache : public testing::Test {
 protected:
  static constexpr int64_t kMegabyte = 1 << 20;

  SharedCache() { Set("OPFUSE_CACHE_DIR", folder.path()); }
  ~SharedCache() override {
    for (const auto& [name, value] : before_) setenv(name.c_str(), value.c_str(), 1);
  }

  void Set(const std::string& variable, const std::string& value) {
    const char* old = std::getenv(variable.c_str());
    before_.try_emplace(variable, old == nullptr ? "" : old);
    setenv(variable.c_str(), value.c_str(), 1);
  }

  static std::string ValueOf(int entry) { return std::to_string(entry) + std::string(30'000, 'v'); }
  static void Write(int entry) {
    WriteCache(kKernelEntries, std::to_string(entry), ValueOf(entry));
  }
  static std::optional<std::string> Read(int entry) {
    return ReadCache(kKernelEntries, std::to_string(entry));
  }

  // Its exit status is 0 if `body` gives true.
  static pid_t Start(const std::function<bool()>& body) {
    const pid_t child = fork();
    if (child == 0) _exit(body() ? 0 : 1);
    return child;
  }
  static int Finish(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  // A write beyond it raises SIGXFSZ.
  static void LimitFilesTo(rlim_t bytes) {
    const rlimit limit{bytes, bytes};
    const rlimit none{};
    setrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_CORE, &none);
  }

  std::vector<std::filesystem::path> Files() const {
    std::vector<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
      if (entry.is_regular_file()) files.push_back(entry);
    }
    return files;
  }
  int64_t Bytes() const {
    uintmax_t bytes = 0;
    for (const auto& file : Files()) bytes += file_size(file);
    return static_cast<int64_t>(bytes);
  }

  ScratchFolder folder;

 private:
  std::map<std::string, std::string> before_;
};

TEST_F(SharedCache, KeepsWithinItsLimitWhatWasUsedLast) {
  Set("OPFUSE_CACHE_MB", "1");
  for (int entry = 0; entry < 100; ++entry) {
    Write(entry);
    ASSERT_LE(Bytes(), kMegabyte);
    ASSERT_EQ(Read(0), ValueOf(0));
  }
  EXPECT_EQ(Read(1), std::nullopt);
  for (int entry = 75; entry < 100; ++entry) EXPECT_EQ(Read(entry), ValueOf(entry));
}

TEST_F(SharedCache, RemovesNoFileButItsOwn) {
  Set("OPFUSE_CACHE_MB", "1");
  Write(0);
  const std::array others = {folder / "kernels/notes.txt", folder / "0123456789abcdef"};
  for (const std::string& path : others) std::ofstream(path) << std::string(kMegabyte, 'x');
  for (int entry = 0; entry < 50; ++entry) Write(entry);
  for (const std::string& path : others) EXPECT_EQ(std::filesystem::file_size(path), kMegabyte);
}

TEST_F(SharedCache, ALimitOfZeroWritesNothingAndABadOneIsAnError) {
  Set("OPFUSE_CACHE_MB", "0");
  Write(0);
  EXPECT_THAT(Files(), testing::IsEmpty());
  for (const char* limit : {"2GB", "-1"}) {
    Set("OPFUSE_CACHE_MB", limit);
    EXPECT_ERROR(Write(0), "OPFUSE_CACHE_MB is");
  }
}

TEST_F(SharedCache, AFullDiskLosesNothing) {
  Write(0);
  const auto overfill = [] {
    std::signal(SIGXFSZ, SIG_IGN);
    LimitFilesTo(10'000);
    Write(0);
    Write(1);
    return Read(0) == ValueOf(0) && !Read(1);
  };
  EXPECT_EQ(Finish(Start(overfill)), 0);
  EXPECT_THAT(Files(), testing::SizeIs(1));
}

TEST_F(SharedCache, AReadOnlyFolderIsStillRead) {
  using std::filesystem::perms;
  Write(0);
  for (const std::string& path : {folder.path(), folder / "kernels"})
    std::filesystem::permissions(path, perms{0555});
  permissions(Files()[0], perms{0444});
  const auto use = [] {
    constexpr uid_t kNobody = 65534;
    if (getuid() == 0 && setuid(kNobody) != 0) return false;  // Root may write anywhere.
    Write(1);
    return Read(0) == ValueOf(0) && !Read(1);
  };
  EXPECT_EQ(Finish(Start(use)), 0);
  for (const std::string& path : {folder.path(), folder / "kernels"})
    std::filesystem::permissions(path, perms::owner_all);
}

TEST_F(SharedCache, AWriterThatIsKilledLosesNothingAndItsFileGoesLater) {
  Set("OPFUSE_CACHE_MB", "1");
  Write(0);
  const auto die_while_writing = [] {
    std::signal(SIGXFSZ, SIG_DFL);
    LimitFilesTo(10'000);
    Write(0);
    return true;
  };
  EXPECT_PRED1(testing::KilledBySignal(SIGXFSZ), Finish(Start(die_while_writing)));
  EXPECT_EQ(Read(0), ValueOf(0));
  EXPECT_THAT(Files(), testing::SizeIs(1));
  // Without nameless files, it leaves one like this. A recent one may still be written to.
  std::ofstream(folder / "kernels/.opfuse-1.tmp") << "part";
  for (const int entry : {1, 2, 3}) Write(entry);
  EXPECT_THAT(Files(), testing::SizeIs(5));
  for (const auto& file : Files())
    last_write_time(file, last_write_time(file) - std::chrono::hours(1));
  for (const int entry : {1, 2, 3}) Write(entry);
  EXPECT_THAT(Files(), testing::SizeIs(4));
}

TEST_F(SharedCache, EightProcessesFillItAtOnce) {
  constexpr int kEntries = 100;
  // They fit in the first limit, and push each other out of the second.
  for (const int megabytes : {64, 1}) {
    Set("OPFUSE_CACHE_DIR", folder / std::to_string(megabytes));
    Set("OPFUSE_CACHE_MB", std::to_string(megabytes));
    std::array<pid_t, 8> children{};
    for (pid_t& child : children) {
      child = Start([&] {
        for (int entry = 0; entry < kEntries; ++entry) {
          Write(entry);
          const std::optional<std::string> value = Read(entry);
          if (value ? *value != ValueOf(entry) : megabytes != 1) return false;
        }
        return true;
      });
    }
    for (const pid_t child : children) EXPECT_EQ(Finish(child), 0);
    if (megabytes == 1) {
      EXPECT_LE(Bytes(), kMegabyte * 3 / 2);  // Each may add a sixteenth.
    } else {
      EXPECT_THAT(Files(), testing::SizeIs(kEntries));
      std::filesystem::remove_all(folder / "64");
    }
  }
}

TEST_F(SharedCache, ShippedArtifactsNeedNeitherItNorTheCompiler) {
  const std::string source = R"(extern "C" __global__ void fill(int* out) { *out = 1; })";
  const auto made = std::make_shared<Artifacts>();
  ArtifactStore maker(std::make_shared<Artifacts>(), made.get());
  const std::string cubin = maker.Kernel(source, 90);
  maker.KeepChoice("launch", "2");
  maker.Note("device", "one GPU");
  EXPECT_EQ(maker.Recall("plans", 16), 16);

  // The cache's own choice does not count, and a kernel that was compiled would be written to it.
  WriteCache(kTuningEntries, "launch", "3");
  std::filesystem::remove_all(folder / "kernels");
  ArtifactStore loader(made);
  EXPECT_EQ(loader.Kernel(source, 90), cubin);
  EXPECT_EQ(loader.FindChoice("launch"), "2");
  EXPECT_EQ(loader.FindChoice("a launch with one candidate"), std::nullopt);
  EXPECT_EQ(loader.Recall("plans", 2), 16);
  loader.Note("device", "one GPU");
  EXPECT_THAT(loader.Differences(), testing::IsEmpty());
  EXPECT_FALSE(std::filesystem::exists(folder / "kernels"));

  ArtifactStore elsewhere(made);
  elsewhere.Note("device", "another");
  EXPECT_NE(elsewhere.Kernel(source, 80), cubin);
  elsewhere.KeepChoice("launch on another", "1");
  EXPECT_THAT(elsewhere.Differences(),
              testing::ElementsAre("device was 'one GPU' and is 'another'", "it lacked kernels: 1",
                                   "it lacked tuning choices: 1"));
}

}  // namespace
}  // namespace opf
