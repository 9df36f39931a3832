// Finds NCCL, and brings what it says into the server's log. Needs none of NVIDIA's headers.
#pragma once

#include <filesystem>
#include <vector>

namespace lossd::shard {

// Where to look, in order: beside this package, on the loader's path, and in the CUDA toolkit.
std::vector<std::filesystem::path> NcclCandidates();

// Gives dlopen's handle of the first that is new enough for CUDA 13. If there is none, the error
// lists those that were passed over.
void* LoadNccl(const std::vector<std::filesystem::path>& candidates);

// NCCL tells which network it has chosen only in its own log. So this has it write that log into a
// pipe, and passes the lines on. Does nothing if the user has asked for that log. Call it before
// NCCL's first use.
void CaptureNcclLog(int rank);

}  // namespace lossd::shard
