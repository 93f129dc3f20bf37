// One inference request: its inputs where the server keeps them, and its one response.
#pragma once

#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "element_types.h"
#include "server_api.h"

namespace opfuse::triton {

struct RequestInput {
  struct Piece {
    const void* data;
    size_t bytes;
    api::Memory memory;
  };

  std::string name;
  const ElementType* type;
  std::vector<int64_t> shape;
  std::vector<Piece> pieces;

  void AppendTo(std::vector<std::byte>& buffer) const;
};

struct Request {
  // Throws if an input's bytes do not fit its shape.
  static Request Read(api::Request* handle);

  // Its share of a batch.
  int64_t rows() const { return inputs.at(0).shape.at(0); }
  // Whether their inputs differ only along the first axis.
  bool JoinsWith(const Request& other) const;
  // The outputs are in host memory.
  void Respond(const std::vector<Tensor>& outputs) const;

  api::Request* handle;
  std::vector<RequestInput> inputs;  // By name.
  std::set<std::string> wanted_outputs;
};

void RespondWithError(api::Request* handle, const std::exception& error);

size_t ByteSize(const ElementType& type, std::span<const int64_t> shape);

}  // namespace opfuse::triton
