// Jacobi's method for Laplace's equation, split by rows among ranks. A CUDA graph holds the kernels, the halo swaps and the
// all-reduce of the residual, so the host only launches it and reads one number. A serial run on the CPU checks the result.
//
//   gpulane launch -n 2 -- ./jacobi          or mpirun, srun or torchrun

#include <cuda_runtime.h>
#include <gpulane.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int WIDTH = 256, ROWS_PER_RANK = 96, SWEEPS_PER_GRAPH = 10, MOST_SWEEPS = 20000;
constexpr double TOLERANCE = 1e-3;
constexpr size_t ROW_BYTES = WIDTH * sizeof(double);

static void check(gpulane_status_t status) {
  if (status == GPULANE_OK) return;
  std::fprintf(stderr, "gpulane: %s\n", gpulane_last_error());
  std::exit(1);
}

static void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

__host__ __device__ static double relaxed(const double *cell) {
  return 0.25 * ((cell[-1] + cell[1]) + (cell[-WIDTH] + cell[WIDTH]));
}

// A block for each row. The first and last row and column are halos or boundaries. `residual` rises to the largest change.
__global__ void sweep(const double *from, double *to, double *residual) {
  int at = (blockIdx.x + 1) * WIDTH + threadIdx.x + 1;
  to[at] = relaxed(from + at);
  // Doubles that are not negative sort as their bits do.
  if (residual) atomicMax(reinterpret_cast<long long *>(residual), __double_as_longlong(fabs(to[at] - from[at])));
}

// Its left side has a wave, which so crosses every rank's halos.
static std::vector<double> first_grid(int rows) {
  std::vector<double> grid((rows + 2) * WIDTH);
  for (int row = 0; row < rows + 2; row++) grid[row * WIDTH] = std::sin(0.05 * row);
  return grid;
}

static int solve_serially(std::vector<double> &grid) {
  std::vector<double> next = grid;
  for (int sweeps = 1;; sweeps++) {
    double residual = 0;
    for (size_t row = WIDTH; row < grid.size() - WIDTH; row += WIDTH)
      for (size_t at = row + 1; at < row + WIDTH - 1; at++) {
        next[at] = relaxed(&grid[at]);
        residual = std::max(residual, std::fabs(next[at] - grid[at]));
      }
    grid.swap(next);
    if (sweeps % SWEEPS_PER_GRAPH == 0 && (residual < TOLERANCE || sweeps >= MOST_SWEEPS)) return sweeps;
  }
}

// Sends the edges of `slab` to the neighbours, and receives theirs into its halos.
static gpulane_plan_t *plan_swap(gpulane_team_t *team, const gpulane_team_info_t &we, double *slab) {
  std::vector<gpulane_item_t> items;
  std::vector<gpulane_endpoint_t *> peers;
  auto swap_with = [&](int rank, int edge, int halo) {
    check(gpulane_team_peer(team, rank, &peers.emplace_back()));
    for (auto [kind, row] : {std::pair{GPULANE_ITEM_SEND, edge}, {GPULANE_ITEM_RECV, halo}}) {
      gpulane_item_t &item = items.emplace_back();
      item.struct_size = sizeof item;
      item.kind = kind;
      item.endpoint = peers.back();
      item.buffer = slab + row * WIDTH;
      item.size = ROW_BYTES;
    }
  };
  if (we.rank > 0) swap_with(we.rank - 1, 1, 0);
  if (we.rank + 1 < we.size) swap_with(we.rank + 1, ROWS_PER_RANK, ROWS_PER_RANK + 1);

  gpulane_worker_t *worker;
  gpulane_plan_t *plan;
  check(gpulane_team_worker(team, &worker));
  check(gpulane_plan_create(worker, items.data(), items.size(), 0, &plan));
  for (gpulane_endpoint_t *peer : peers) check(gpulane_endpoint_destroy(peer));
  check(gpulane_worker_destroy(worker));
  return plan;
}

int main() {
  gpulane_team_t *team;
  gpulane_team_info_t we{};
  we.struct_size = sizeof we;
  check(gpulane_team_from_env(nullptr, &team));
  check(gpulane_team_query(team, &we));
  if (we.cuda_ordinal == GPULANE_NO_GPU) return std::fprintf(stderr, "Rank %d has no GPU.\n", we.rank), 1;
  check(cudaSetDevice(we.cuda_ordinal));

  std::vector<double> whole = first_grid(we.size * ROWS_PER_RANK), ours((ROWS_PER_RANK + 2) * WIDTH);
  const size_t first = size_t{ROWS_PER_RANK} * WIDTH * we.rank, bytes = ours.size() * sizeof(double);
  double *slabs[2], *residual, last_residual;
  gpulane_plan_t *swaps[2];
  for (int side = 0; side < 2; side++) {
    check(cudaMalloc(&slabs[side], bytes));
    check(cudaMemcpy(slabs[side], &whole[first], bytes, cudaMemcpyHostToDevice));
    swaps[side] = plan_swap(team, we, slabs[side]);
  }
  check(cudaMalloc(&residual, sizeof(double)));
  check(cudaDeviceSynchronize());

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(cudaMemsetAsync(residual, 0, sizeof(double), stream));
  for (int nth = 1; nth <= SWEEPS_PER_GRAPH; nth++) {
    double *measured = nth == SWEEPS_PER_GRAPH ? residual : nullptr;
    sweep<<<ROWS_PER_RANK, WIDTH - 2, 0, stream>>>(slabs[1 - nth % 2], slabs[nth % 2], measured);
    check(gpulane_plan_start(swaps[nth % 2], stream));
  }
  check(gpulane_all_reduce(team, residual, residual, 1, GPULANE_FLOAT64, GPULANE_MAX, stream, nullptr));
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&instance, graph, 0));

  int sweeps = 0;
  do {
    check(cudaGraphLaunch(instance, stream));
    check(cudaStreamSynchronize(stream));
    // A stream goes on if a peer dies, so ask before trusting what it has computed.
    for (gpulane_plan_t *swap : swaps) check(gpulane_plan_status(swap));
    check(gpulane_team_status(team));
    check(cudaMemcpy(&last_residual, residual, sizeof(double), cudaMemcpyDeviceToHost));
    sweeps += SWEEPS_PER_GRAPH;
  } while (last_residual >= TOLERANCE && sweeps < MOST_SWEEPS);
  check(cudaMemcpy(ours.data(), slabs[0], bytes, cudaMemcpyDeviceToHost));

  int matching = solve_serially(whole) == sweeps && std::equal(ours.begin(), ours.end(), &whole[first]);
  check(gpulane_all_reduce(team, &matching, &matching, 1, GPULANE_INT32, GPULANE_SUM, GPULANE_NO_STREAM, nullptr));
  if (we.rank == 0)
    std::printf("%d of %d ranks match the serial run bit for bit, after %d sweeps to a residual of %.3g\n", matching,
                we.size, sweeps, last_residual);

  check(cudaGraphExecDestroy(instance));
  check(cudaGraphDestroy(graph));
  for (gpulane_plan_t *swap : swaps) check(gpulane_plan_destroy(swap));
  check(gpulane_team_destroy(team));
  for (double *memory : {slabs[0], slabs[1], residual}) check(cudaFree(memory));
  check(cudaStreamDestroy(stream));
  return matching != we.size;
}
