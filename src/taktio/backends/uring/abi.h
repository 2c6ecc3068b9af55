/* The part of the io_uring ABI that the native ring uses. It is declared here because a build
   machine's kernel headers are often older than the kernel that the wheel will run on. */

#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef __NR_io_uring_setup
#define __NR_io_uring_setup 425
#define __NR_io_uring_enter 426
#define __NR_io_uring_register 427
#endif

typedef struct {
    uint8_t opcode, flags;
    uint16_t ioprio;
    int32_t fd;
    uint64_t off, addr;
    uint32_t len, op_flags;
    uint64_t user_data;
    uint16_t buf_group, personality;
    uint32_t file_index;
    uint64_t reserved[2];
} Sqe;

typedef struct { uint64_t user_data; int32_t res; uint32_t flags; } Cqe;
typedef struct { uint32_t head, tail, mask, entries, flags, dropped, array, reserved[3]; } SqOffsets;
typedef struct { uint32_t head, tail, mask, entries, overflow, cqes, flags, reserved[3]; } CqOffsets;

typedef struct {
    uint32_t sq_entries, cq_entries, flags, sq_thread_cpu, sq_thread_idle, features, reserved[4];
    SqOffsets sq_off;
    CqOffsets cq_off;
} Params;

typedef struct { int64_t seconds, nanoseconds; } Timespec;
typedef struct { uint64_t sigmask; uint32_t sigmask_size, reserved; uint64_t timespec; } WaitArgument;
typedef struct { uint8_t op, reserved; uint16_t flags; uint32_t reserved2; } ProbedOp;
typedef struct { uint8_t last_op, count, reserved[14]; ProbedOp ops[256]; } Probe;

/* The tail of a buffer ring overlays the last field of its first entry. */
typedef struct { uint64_t addr; uint32_t len; uint16_t id, tail; } Buffer;
typedef struct { uint64_t ring; uint32_t entries; uint16_t group, flags; uint64_t reserved[3]; } BufferRing;

_Static_assert(sizeof(Sqe) == 64 && sizeof(Params) == 120 && sizeof(BufferRing) == 40, "io_uring ABI");

#define load_acquire(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define store_release(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)
#define clear_bits(pointer, bits) __atomic_fetch_and(pointer, ~(bits), __ATOMIC_SEQ_CST)

/* poll32_events has its halves swapped on big-endian machines. */
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#define poll_mask(events) ((uint32_t)(events) << 16)
#else
#define poll_mask(events) (events)
#endif

#define ring_setup(entries, params) syscall(__NR_io_uring_setup, entries, params)
#define ring_register(fd, opcode, argument, count) syscall(__NR_io_uring_register, fd, opcode, argument, count)
#define ring_enter(fd, submit, wait, flags, argument) \
    syscall(__NR_io_uring_enter, fd, submit, wait, flags, argument, sizeof(WaitArgument))
