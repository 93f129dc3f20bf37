#include "frontend/import/lowering.h"

#include "frontend/lowerings/families.h"

namespace opf {

const LoweringTable& LoweringTable::Get() {
  static const LoweringTable kTable = [] {
    LoweringTable table;
    AddActivations(table);
    AddArithmetic(table);
    AddAttention(table);
    AddConstants(table);
    AddConvolutions(table);
    AddEinsum(table);
    AddGroupQueryAttention(table);
    AddIndexing(table);
    AddMovement(table);
    AddNormalizations(table);
    AddExperts(table);
    AddPackedWeights(table);
    AddPadding(table);
    AddPools(table);
    AddMatMuls(table);
    AddQLinear(table);
    AddQuantization(table);
    AddRandom(table);
    AddRecurrent(table);
    AddReductions(table);
    AddResize(table);
    AddRuntimeAttention(table);
    AddRuntimeFusions(table);
    AddSampling(table);
    AddScans(table);
    AddDeterminant(table);
    AddScatters(table);
    AddSignals(table);
    AddTraditionalMl(table);
    return table;
  }();
  return kTable;
}

void LoweringTable::Add(const std::string& name, Form form, std::function<Results(OnnxOp&)> lower) {
  if (!lowerings_.emplace(name, Lowering{form, std::move(lower)}).second) {
    throw InternalError(name, " has two lowerings");
  }
}

const Lowering* LoweringTable::Find(const std::string& name) const {
  const auto found = lowerings_.find(name);
  return found == lowerings_.end() ? nullptr : &found->second;
}

}  // namespace opf
