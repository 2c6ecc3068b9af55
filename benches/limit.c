/* The dispatch and echo benchmarks with no Python at all. Prints round trips per CPU-second. */

#include <assert.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "abi.h"

enum { ENTRIES = 512, PROGRAMS = 256, ENDS = 256, MESSAGE_BYTES = 64 };
enum { NOP = 0, SEND = 26, RECV = 27 };
enum { DEFERRED = 1 << 12 | 1 << 13, GETEVENTS = 1 | 1 << 3, OFFSET_SQES = 0x10000000 };

static int ring;
static Sqe *sqes;
static Cqe *cqes;
static uint32_t *sq_tail, *cq_head, *cq_tail, cq_mask, queued;

static void open_ring(void) {
    Params params = {.flags = DEFERRED};
    ring = ring_setup(ENTRIES, &params);
    assert(ring >= 0);
    int access = PROT_READ | PROT_WRITE;
    char *queues = mmap(0, params.sq_off.array + ENTRIES * sizeof(uint32_t), access, MAP_SHARED, ring, 0);
    sqes = mmap(0, ENTRIES * sizeof(Sqe), access, MAP_SHARED, ring, OFFSET_SQES);
    cqes = (Cqe *)(queues + params.cq_off.cqes);
    sq_tail = (uint32_t *)(queues + params.sq_off.tail);
    cq_head = (uint32_t *)(queues + params.cq_off.head);
    cq_tail = (uint32_t *)(queues + params.cq_off.tail);
    cq_mask = params.cq_entries - 1;
    for (uint32_t slot = 0; slot < ENTRIES; slot++) ((uint32_t *)(queues + params.sq_off.array))[slot] = slot;
}

static void queue(int opcode, int fd, void *buffer, uint32_t size) {
    sqes[(*sq_tail + queued++) % ENTRIES] = (Sqe){.opcode = opcode, .fd = fd, .addr = (uintptr_t)buffer, .len = size};
}

/* Submits what is queued, and checks that all of it gives `expected`. */
static void finish(int expected) {
    WaitArgument argument = {0};
    store_release(sq_tail, *sq_tail + queued);
    long submitted = ring_enter(ring, queued, queued, GETEVENTS, &argument);
    assert(submitted == queued && load_acquire(cq_tail) - *cq_head == queued);
    for (; queued; queued--) assert(cqes[(*cq_head)++ & cq_mask].res == expected);
}

static void connect_pairs(int *ends) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0);
    assert(!bind(listener, (void *)&address, size) && !listen(listener, 1));
    assert(!getsockname(listener, (void *)&address, &size));
    for (int end = 0; end < ENDS; end++) {
        ends[end] = end % 2 ? accept(listener, 0, 0) : socket(AF_INET, SOCK_STREAM, 0);
        assert(end % 2 || !connect(ends[end], (void *)&address, size));
        setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
}

int main(int count, char **arguments) {
    static char buffers[ENDS][4096];
    int ends[ENDS], echo = count > 1 && !strcmp(arguments[1], "echo"), ticks = echo ? 800 : 20000;
    open_ring();
    if (echo) connect_pairs(ends);
    clock_t start = clock();
    for (int tick = 0; tick < ticks; tick++) {
        if (echo) {
            for (int end = tick % 2; end < ENDS; end += 2) queue(SEND, ends[end], buffers[end], MESSAGE_BYTES);
            for (int end = !(tick % 2); end < ENDS; end += 2) queue(RECV, ends[end], buffers[end], 4096);
        } else {
            for (int program = 0; program < PROGRAMS; program++) queue(NOP, -1, 0, 0);
        }
        finish(echo ? MESSAGE_BYTES : 0);
    }
    double trips = echo ? ticks / 2 * (ENDS / 2) : ticks * PROGRAMS;
    printf("%f\n", trips * CLOCKS_PER_SEC / (clock() - start));
}
