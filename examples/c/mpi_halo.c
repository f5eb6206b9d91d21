// A stencil on a torus, split by columns among MPI ranks. Its halos go from GPU to GPU in place, and a serial run checks
// the result. The stencil itself runs on the CPU, so that this needs no CUDA toolkit; jacobi.cu has kernels.
//
//   mpicc mpi_halo.c $(pkg-config --cflags --libs gpulane) -Wl,-rpath,$(pkg-config --variable=libdir gpulane)
//   mpirun -n 4 ./a.out

#include <gpulane_mpi.h>
#include <stdio.h>
#include <stdlib.h>

// A rank has COLUMNS columns, with a halo at each side.
enum { ROWS = 512, COLUMNS = 6, PITCH = COLUMNS + 2, STEPS = 10 };
enum { LEFTWARD, RIGHTWARD, COPY };
static const size_t BYTES = sizeof(int) * ROWS * PITCH;

static void check(gpulane_status_t status) {
  if (status == GPULANE_OK) return;
  fprintf(stderr, "gpulane: %s\n", gpulane_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// In place of cudaMemcpy, a message to ourselves.
static void copy(gpulane_worker_t *worker, gpulane_endpoint_t *self, void *to, const void *from) {
  gpulane_request_t *sent;
  check(gpulane_send(self, COPY, from, BYTES, GPULANE_NO_STREAM, NULL, &sent));
  check(gpulane_recv(worker, NULL, COPY, to, BYTES, GPULANE_NO_STREAM, NULL, NULL));
  check(gpulane_wait(&sent, GPULANE_FOREVER, NULL));
}

// Each neighbour has its own weight, so that halos which were swapped would show.
static void step(int *cells, int pitch) {
  int *old = malloc(sizeof(int) * ROWS * pitch);
  for (int at = 0; at < ROWS * pitch; at++) old[at] = cells[at];
  for (int row = 0; row < ROWS; row++)
    for (int column = 1; column < pitch - 1; column++) {
      int at = row * pitch + column, above = (row + ROWS - 1) % ROWS * pitch + column;
      cells[at] = (old[at] + 3 * old[at - 1] + 5 * old[at + 1] + 7 * old[above]) % 65521;
    }
  free(old);
}

static int *first_cells(int first_column, int pitch) {
  int *cells = malloc(sizeof(int) * ROWS * pitch);
  for (int at = 0; at < ROWS * pitch; at++) cells[at] = at / pitch * 31 + (first_column + at % pitch) * 17;
  return cells;
}

static int matches_a_serial_run(const int *ours, int rank, int size) {
  int pitch = size * COLUMNS + 2, *all = first_cells(0, pitch), matches = 1;
  for (int nth = 0; nth < STEPS; nth++) {
    for (int *row = all; row < all + ROWS * pitch; row += pitch) row[0] = row[pitch - 2], row[pitch - 1] = row[1];
    step(all, pitch);
  }
  for (int row = 0; row < ROWS; row++)
    for (int column = 1; column <= COLUMNS; column++)
      matches &= ours[row * PITCH + column] == all[row * pitch + rank * COLUMNS + column];
  free(all);
  return matches;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  gpulane_team_t *team;
  gpulane_team_info_t we = {.struct_size = sizeof we};
  check(gpulane_team_from_mpi(NULL, MPI_COMM_WORLD, &team));
  check(gpulane_team_query(team, &we));

  gpulane_context_t *context;
  gpulane_worker_t *worker;
  gpulane_endpoint_t *left, *right, *self;
  check(gpulane_team_context(team, &context));
  check(gpulane_team_worker(team, &worker));
  check(gpulane_team_peer(team, (we.rank + we.size - 1) % we.size, &left));
  check(gpulane_team_peer(team, (we.rank + 1) % we.size, &right));
  check(gpulane_team_peer(team, we.rank, &self));

  // One layout serves every column, as it counts from the pointer that it is given with.
  gpulane_layout_t *layout;
  check(gpulane_layout_strided(0, sizeof(int), ROWS, sizeof(int) * PITCH, 1, 0, &layout));
  gpulane_options_t column = {.struct_size = sizeof column, .layout = layout};
  size_t reach = BYTES - sizeof(int) * (PITCH - 1);

  void *memory;
  check(gpulane_alloc(context, we.cuda_ordinal == GPULANE_NO_GPU ? GPULANE_MEMORY_HOST_SHARED : GPULANE_MEMORY_CUDA, BYTES, &memory));
  int *grid = memory, *cells = first_cells(we.rank * COLUMNS, PITCH);
  for (int nth = 0; nth < STEPS; nth++) {
    copy(worker, self, grid, cells);
    gpulane_request_t *swap[4];
    check(gpulane_recv(worker, left, RIGHTWARD, grid, reach, GPULANE_NO_STREAM, &column, &swap[0]));
    check(gpulane_recv(worker, right, LEFTWARD, grid + COLUMNS + 1, reach, GPULANE_NO_STREAM, &column, &swap[1]));
    check(gpulane_send(left, LEFTWARD, grid + 1, reach, GPULANE_NO_STREAM, &column, &swap[2]));
    check(gpulane_send(right, RIGHTWARD, grid + COLUMNS, reach, GPULANE_NO_STREAM, &column, &swap[3]));
    check(gpulane_wait_all(swap, 4, GPULANE_FOREVER));
    copy(worker, self, cells, grid);
    step(cells, PITCH);
  }

  gpulane_path_t path = {.struct_size = sizeof path};
  check(gpulane_endpoint_query(right, &path));
  printf("rank %d has GPU %d, and reaches its right by %s\n", we.rank, we.cuda_ordinal, path.lane);
  int matching = matches_a_serial_run(cells, we.rank, we.size);
  check(gpulane_all_reduce(team, &matching, &matching, 1, GPULANE_INT32, GPULANE_SUM, GPULANE_NO_STREAM, NULL));
  if (we.rank == 0) printf("%d of %d ranks match the serial run after %d steps\n", matching, we.size, STEPS);

  free(cells);
  check(gpulane_free(grid));
  check(gpulane_layout_destroy(layout));
  check(gpulane_endpoint_destroy(left));
  check(gpulane_endpoint_destroy(right));
  check(gpulane_endpoint_destroy(self));
  check(gpulane_worker_destroy(worker));
  check(gpulane_context_destroy(context));
  check(gpulane_team_destroy(team));
  MPI_Finalize();
  return matching != we.size;
}
