// What the tests hand to a generated kernel that was compiled for the CPU.
#pragma once

struct HostRange {
  const void* first;
  const void* last;
};

struct HostLaunch {
  void** parameters;  // Pointers to each, as CUDA takes them.
  const HostRange* buffers;
  int inputs, outputs;
  unsigned blocks, threads, cluster;
  const char* violation;  // Set if the kernel did what a GPU would not allow.
};
