// Connects two workers, and sends three numbers into GPU memory and back. A peer in another process or on another host
// needs no other calls.
//
//   cc hello.c $(pkg-config --cflags --libs gpulane) -Wl,-rpath,$(pkg-config --variable=libdir gpulane)

#include <gpulane.h>
#include <stdio.h>
#include <stdlib.h>

static void check(gpulane_status_t status) {
  if (status == GPULANE_OK) return;
  fprintf(stderr, "gpulane: %s\n", gpulane_last_error());
  exit(1);
}

int main(void) {
  gpulane_context_t *context;
  gpulane_memory_t memory = GPULANE_MEMORY_CUDA;
  gpulane_status_t opened = gpulane_context_create(0, NULL, &context);
  if (opened == GPULANE_ERROR_NO_GPU) {
    printf("Using host memory: %s\n", gpulane_last_error());
    memory = GPULANE_MEMORY_HOST_SHARED;
    opened = gpulane_context_create(GPULANE_NO_GPU, NULL, &context);
  }
  check(opened);

  gpulane_worker_t *client, *server;
  check(gpulane_worker_create(context, &client));
  check(gpulane_worker_create(context, &server));

  int port;
  char at[32];
  gpulane_listener_t *listener;
  gpulane_endpoint_t *to_server, *to_client;
  check(gpulane_listen(server, "127.0.0.1:0", &port, &listener));
  snprintf(at, sizeof at, "127.0.0.1:%d", port);
  check(gpulane_connect_to(client, at, &to_server));
  check(gpulane_accept(listener, 10.0, &to_client));

  // Memory from cudaMalloc would do as well.
  float numbers[3] = {1, 2, 3}, echo[3];
  void *stored;
  check(gpulane_alloc(context, memory, sizeof numbers, &stored));

  // A call that is given no request returns when it has ended.
  gpulane_request_t *request;
  check(gpulane_send(to_server, 7, numbers, sizeof numbers, GPULANE_NO_STREAM, NULL, &request));
  check(gpulane_recv(server, to_client, 7, stored, sizeof numbers, GPULANE_NO_STREAM, NULL, NULL));
  check(gpulane_wait(&request, GPULANE_FOREVER, NULL));

  gpulane_result_t message = {.struct_size = sizeof message};
  check(gpulane_recv(client, to_server, 7, echo, sizeof echo, GPULANE_NO_STREAM, NULL, &request));
  check(gpulane_send(to_client, 7, stored, sizeof numbers, GPULANE_NO_STREAM, NULL, NULL));
  check(gpulane_wait(&request, GPULANE_FOREVER, &message));
  printf("[%.1f, %.1f, %.1f] arrived with tag %d\n", echo[0], echo[1], echo[2], (int)message.tag);

  check(gpulane_free(stored));
  check(gpulane_endpoint_destroy(to_server));
  check(gpulane_endpoint_destroy(to_client));
  check(gpulane_listener_destroy(listener));
  check(gpulane_worker_destroy(client));
  check(gpulane_worker_destroy(server));
  check(gpulane_context_destroy(context));
  return 0;
}
