/* Small writes, held back so that a tick's sends reach the kernel together.

   No write may wait much over a millisecond, even behind a callback that blocks for a minute. Only
   another thread can promise that, so writes are held only while a watchdog thread runs, which sends
   whatever grows old. It never touches Python. It starts when writes that share a tick come fast enough
   to pay for its wake-ups, and exits when they slow down: a quiet loop, or one that writes once a tick,
   sends each write at once, and has no thread. */

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#ifndef SO_COOKIE
#define SO_COOKIE 57
#endif

enum { OUTBOX_PARCELS = 256, OUTBOX_BYTES = 256 << 10 };
enum { OUTBOX_ADDED, OUTBOX_JOINED, OUTBOX_DUE, OUTBOX_DECLINED };

/* The loop's own thread sends first if it can, since the bytes are in its cache. */
enum { LOOP_SENDS_NS = 700000, WATCHDOG_SENDS_NS = 900000, LONGEST_HOLD_NS = 1000000 };
enum { START_WINDOW_NS = 8000000, START_WRITES = 32, STOP_WINDOW_NS = 50000000, STOP_WRITES = 100 };

/* One socket's bytes. `start` moves up as they are sent. A `cookie` other than 0 is checked first. */
typedef struct { uint64_t cookie; int fd, error, start, end; } Parcel;

typedef struct {
    pthread_mutex_t lock; /* Guards every field, and unclaimed parcels. */
    pthread_cond_t stop;
    pthread_t watchdog;
    int watched, joinable;
    int count, used;
    int claimed; /* Parcels below this have been given to the kernel. */
    int writes; /* In this window, not counting the first of each tick. */
    int tick_has_write; /* The loop's own, and so not guarded. */
    int64_t window_start_ns, oldest_ns;
    Parcel parcels[OUTBOX_PARCELS];
    char bytes[OUTBOX_BYTES];
} Outbox;

static inline int64_t outbox_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

/* Also for a forked child, where the lock may be held by a thread that is gone. */
static inline void outbox_init(Outbox *box) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&box->stop, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&box->lock, NULL);
    box->watched = box->joinable = box->count = box->used = box->claimed = box->writes = box->tick_has_write = 0;
    box->window_start_ns = 0;
}

/* A number that the kernel never gives to another socket; 0 if `fd` is not one. */
static inline uint64_t socket_cookie(int fd) {
    uint64_t cookie = 0;
    socklen_t size = sizeof(cookie);
    getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &size);
    return cookie;
}

/* Where to send a parcel: nowhere, which gives EBADF, if its number has passed to another file. */
static inline int parcel_fd(Parcel *parcel) {
    return parcel->cookie && socket_cookie(parcel->fd) != parcel->cookie ? -1 : parcel->fd;
}

static inline void parcel_sent(Parcel *parcel, int result) {
    if (result >= 0) parcel->start += result;
    else if (result != -EAGAIN && result != -EINTR) parcel->error = -result;
}

static void outbox_send_locked(Outbox *box) {
    for (; box->claimed < box->count; box->claimed++) {
        Parcel *parcel = &box->parcels[box->claimed];
        int size = parcel->end - parcel->start;
        int sent = send(parcel_fd(parcel), box->bytes + parcel->start, size, MSG_NOSIGNAL | MSG_DONTWAIT);
        parcel_sent(parcel, sent < 0 ? -errno : sent);
    }
}

static void *outbox_watch(void *argument) {
    Outbox *box = argument;
    pthread_mutex_lock(&box->lock);
    while (box->watched) {
        int64_t now = outbox_now_ns();
        if (now - box->window_start_ns > STOP_WINDOW_NS) {
            box->watched = box->writes >= STOP_WRITES;
            box->window_start_ns = now;
            box->writes = 0;
        }
        if (!box->watched || now - box->oldest_ns >= WATCHDOG_SENDS_NS) outbox_send_locked(box);
        int64_t wake = (box->claimed < box->count ? box->oldest_ns : now) + LONGEST_HOLD_NS;
        struct timespec deadline = {wake / 1000000000, wake % 1000000000};
        if (box->watched) pthread_cond_timedwait(&box->stop, &box->lock, &deadline);
    }
    pthread_mutex_unlock(&box->lock);
    return NULL;
}

static void outbox_consider_watching(Outbox *box, int64_t now) {
    if (now - box->window_start_ns > START_WINDOW_NS) {
        box->window_start_ns = now;
        box->writes = 0;
    }
    if (box->writes != START_WRITES) return;
    if (box->joinable) pthread_join(box->watchdog, NULL); /* It has let go of the lock for good. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    box->oldest_ns = now;
    box->watched = box->joinable = !pthread_create(&box->watchdog, NULL, outbox_watch, box);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static inline void outbox_stop_watching(Outbox *box) {
    if (!box->joinable) return;
    pthread_mutex_lock(&box->lock);
    box->watched = 0;
    pthread_cond_signal(&box->stop);
    pthread_mutex_unlock(&box->lock);
    pthread_join(box->watchdog, NULL);
    box->joinable = box->writes = 0;
}

/* Hold `data` in parcel `index`, or in a new one if that is -1, unless that would exceed `most` bytes.
   OUTBOX_DUE asks the caller to send and empty the outbox, and to try again. */
static inline int outbox_add(
    Outbox *box, int index, int fd, uint64_t cookie, const char *data, int size, int most
) {
    int verdict = index < 0 ? OUTBOX_ADDED : OUTBOX_JOINED, shares_tick = box->tick_has_write;
    box->tick_has_write = 1;
    int64_t now = outbox_now_ns();
    pthread_mutex_lock(&box->lock);
    box->writes += shares_tick;
    if (!box->watched && shares_tick) outbox_consider_watching(box, now);
    Parcel *parcel = &box->parcels[index < 0 ? box->count : index];
    int held = index < 0 ? 0 : parcel->end - parcel->start;
    if (!box->watched || held + size > most) {
        verdict = OUTBOX_DECLINED;
    } else if (box->count && (box->claimed || now - box->oldest_ns > LOOP_SENDS_NS
                              || box->count == OUTBOX_PARCELS || box->used + held + size > OUTBOX_BYTES)) {
        verdict = OUTBOX_DUE;
    } else {
        if (!box->count) box->oldest_ns = now;
        if (index < 0) {
            *parcel = (Parcel){cookie, fd, 0, box->used, box->used};
            box->count++;
        } else if (parcel->end != box->used) {
            memcpy(box->bytes + box->used, box->bytes + parcel->start, held);
            parcel->start = box->used;
            box->used += held;
        }
        memcpy(box->bytes + box->used, data, size);
        parcel->end = box->used += size;
    }
    pthread_mutex_unlock(&box->lock);
    return verdict;
}

static inline void outbox_send(Outbox *box) {
    pthread_mutex_lock(&box->lock);
    outbox_send_locked(box);
    pthread_mutex_unlock(&box->lock);
}

/* Take the unsent parcels from the watchdog. Gives the index of the first. */
static inline int outbox_claim(Outbox *box) {
    pthread_mutex_lock(&box->lock);
    int first = box->claimed;
    box->claimed = box->count;
    pthread_mutex_unlock(&box->lock);
    return first;
}

static inline void outbox_empty(Outbox *box) {
    pthread_mutex_lock(&box->lock);
    box->count = box->used = box->claimed = 0;
    pthread_mutex_unlock(&box->lock);
}
