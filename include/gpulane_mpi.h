// A team from an MPI communicator. This is compiled into your program, so libgpulane links no MPI and works with any.

#ifndef GPULANE_MPI_H
#define GPULANE_MPI_H

#include <mpi.h>

#include "gpulane.h"

// Not for programs.
static inline int gpulane_mpi_all_gather_(const void *part, void *all, size_t size, void *comm) {
  return MPI_Allgather(part, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, *(MPI_Comm *)comm);
}

// Makes a team of the ranks of `comm`, with the same numbers. Every rank must call it, and if one cannot start, it fails on
// all. Without the optional `context`, each rank gets a well-placed GPU. Ranks on several hosts need no key, as MPI then
// carries a new one. MPI is used only during this call, so the team may outlive `comm` and MPI_Finalize.
static inline gpulane_status_t gpulane_team_from_mpi(const gpulane_context_t *context, MPI_Comm comm,
                                                     gpulane_team_t **team) {
  int has_started = 0, has_ended = 0, is_inter = 1, rank = 0, size = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  if (has_started && !has_ended && comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_inter);
  if (!is_inter) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
  }
  return gpulane_team_from_all_gather(context, rank, size, gpulane_mpi_all_gather_, &comm, 1, team);
}

#endif
