// Preloaded into a client, it holds back all that arrives from a server for 200 µs, and so adds that to each round trip.
#define _GNU_SOURCE
#include <sys/socket.h>
#include <time.h>

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

ssize_t recv(int socket, void* buffer, size_t len, int flags) {
    ssize_t count = recvfrom(socket, buffer, len, flags, 0, 0);
    for (long long end = now() + 200000; count > 0 && now() < end;) {}
    return count;
}
