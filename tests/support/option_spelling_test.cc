#include "support/option_spelling.h"

#include <gmock/gmock.h>

namespace opf {
namespace {

std::vector<std::string> SpellingsFor(Caller caller) {
  SetCaller(caller);
  std::vector<std::string> spellings = {SpellOption("stop-after"),
                                        SpellOption("tune", "false"),
                                        SpellOption("opset", "23"),
                                        SpellOption("device", "cpu"),
                                        SpellOptions("dim", {"m=N", "n=1:2:4"}),
                                        SpellOption("shape", "a=b=2,3"),
                                        SpellCommand("explain", "--all"),
                                        IfCommandLine("--inputs DIR")};
  SetCaller(Caller::kLibrary);
  return spellings;
}

TEST(OptionSpelling, TheCommandLineHasFlags) {
  EXPECT_THAT(SpellingsFor(Caller::kCommandLine),
              testing::ElementsAre("--stop-after", "--no-tune", "--opset 23", "--device cpu",
                                   "--dim m=N --dim n=1:2:4", "--shape a=b=2,3",
                                   "`opfuse explain --all`", "--inputs DIR"));
}

TEST(OptionSpelling, PythonHasKeywords) {
  EXPECT_THAT(SpellingsFor(Caller::kPython),
              testing::ElementsAre("the option stop_after", "tune=False", "opset=23",
                                   R"(device="cpu")", R"(dim={"m": N, "n": [1, 2, 4]})",
                                   R"(shape={"a=b": [2, 3]})", "opfuse.explain", ""));
}

TEST(OptionSpelling, TheLibraryHasNamesAndValues) {
  EXPECT_THAT(
      SpellingsFor(Caller::kLibrary),
      testing::ElementsAre("the option stop-after", R"(the option tune set to "false")",
                           R"(the option opset set to "23")", R"(the option device set to "cpu")",
                           R"(the option dim set to "m=N" and "n=1:2:4")",
                           R"(the option shape set to "a=b=2,3")", "opfuse_explain", ""));
}

}  // namespace
}  // namespace opf
