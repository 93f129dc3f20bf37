// Loads a model or a plan file, compiles it for a GPU if there is one, and runs it on random
// inputs.
#include <iostream>

#include "opfuse/opfuse.hpp"

int main(int argc, char** argv) try {
  const auto model = opfuse::Model::Load(argc > 1 ? argv[1] : "model.onnx").value();
  if (const std::string warning = opfuse::CheckDevice().value(); !warning.empty())
    std::cerr << warning << '\n';
  const auto engine = model.Compile({{"device", "auto"}}).value();
  // Your own data goes in as opfuse::Tensor::OnHost("x", pointer, {rows, columns}), or OnDevice.
  auto inputs = opfuse::Tensors::Create().value();
  inputs.FillRandom(model).value();
  const auto outputs = engine.Run(inputs.views()).value();
  std::cout << outputs.Describe().value() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
