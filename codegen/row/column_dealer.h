// The columns of each thread of a row. Those past the end repeat the last ones, and are not valid.
#pragma once

#include <string>
#include <vector>

#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"

namespace opf {

class ColumnDealer {
 public:
  ColumnDealer(int64_t threads, int64_t lanes, ScalarProgram& program)
      : threads_(threads), lanes_(lanes), program_(program) {}

  std::vector<Column> Deal(int64_t length);
  // Of the variables that it gave out, from `lane`.
  std::string Definitions(SizeArguments& sizes) const;

 private:
  int64_t threads_, lanes_;
  ScalarProgram& program_;
  Ints lefts_;  // The threads that have a row's last vectors, for each length of row.
};

}  // namespace opf
