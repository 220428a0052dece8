// A group made from an MPI communicator. Header-only, so that Ferry itself links no MPI.
#pragma once

#include <mpi.h>

#include <numeric>
#include <string>
#include <vector>

#include "ferry/error.hpp"
#include "ferry/group.hpp"

namespace ferry {

inline Group mpi_group(MPI_Comm comm) {
  const auto check = [](int code) {
    if (code != MPI_SUCCESS) throw Error("an MPI call failed at set-up with code " + std::to_string(code));
  };
  Group group;
  check(MPI_Comm_rank(comm, &group.rank));
  check(MPI_Comm_size(comm, &group.size));
  group.all_gather = [comm, check, size = group.size](const std::string& mine) {
    const int length = static_cast<int>(mine.size());
    std::vector<int> lengths(size);
    check(MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm));
    std::vector<int> starts(size);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    std::string joined(starts.back() + lengths.back(), '\0');
    check(MPI_Allgatherv(mine.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(),
                         MPI_BYTE, comm));
    std::vector<std::string> all(size);
    for (int rank = 0; rank < size; ++rank) all[rank] = joined.substr(starts[rank], lengths[rank]);
    return all;
  };
  return group;
}

}  // namespace ferry
