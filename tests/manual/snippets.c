// The manual's C snippets, each with the variables that it takes for granted. scripts/check-c-examples compiles them.

#include <gpulane.h>
#include <stdio.h>

void check(gpulane_status_t status);

void sum(float *gradient, size_t count, gpulane_stream_t stream) {
  gpulane_team_t *team;
  if (gpulane_team_from_env(NULL, &team) != GPULANE_OK ||
      gpulane_all_reduce(team, gradient, gradient, count, GPULANE_FLOAT32, GPULANE_SUM, stream, NULL) != GPULANE_OK)
    fprintf(stderr, "%s\n", gpulane_last_error());
}

void swap(gpulane_worker_t *worker, gpulane_endpoint_t *left, gpulane_endpoint_t *right, void *halo, void *edge, size_t size,
          gpulane_stream_t stream) {
  gpulane_request_t *requests[2];
  check(gpulane_recv(worker, left, 1, halo, size, stream, NULL, &requests[0]));
  check(gpulane_send(right, 1, edge, size, stream, NULL, &requests[1]));
  check(gpulane_wait_all(requests, 2, GPULANE_FOREVER));
}
