// A stream for each rank, and a seeded scheduler that runs their kernels.
#pragma once

#include "gpu.h"

namespace streams {

// Without `finds_races`, a run goes on past them.
void reset(int ranks, bool finds_races);

void enqueue(int rank, int blocks, int roles, int threads, size_t dynamic_shared_bytes,
             std::function<void()> kernel);

// After this many turns of its warps the rank stops for good, in the middle of any kernel.
void stop_after(int rank, int turns);

int queued_kernels(int rank);

// Runs all streams and the NIC to their end, or to the first race.
void run(unsigned seed);

// The running block's shared variable of this name. A size of 0 means its dynamic shared memory.
void* shared_variable(const char* name, size_t bytes);

}  // namespace streams
