from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "abi.h" nogil:
    ctypedef struct Sqe:
        uint8_t opcode, flags
        uint16_t ioprio, buf_group
        int32_t fd
        uint32_t len, op_flags
        uint64_t off, addr, user_data

    ctypedef struct Cqe:
        uint64_t user_data
        int32_t res
        uint32_t flags

    ctypedef struct SqOffsets:
        uint32_t head, tail, flags, array

    ctypedef struct CqOffsets:
        uint32_t head, tail, cqes

    ctypedef struct Params:
        uint32_t sq_entries, cq_entries, flags, features
        SqOffsets sq_off
        CqOffsets cq_off

    ctypedef struct Timespec:
        int64_t seconds, nanoseconds

    ctypedef struct WaitArgument:
        uint64_t timespec

    ctypedef struct ProbedOp:
        uint16_t flags

    ctypedef struct Probe:
        ProbedOp ops[256]

    ctypedef struct Buffer:
        uint64_t addr
        uint32_t len
        uint16_t id, tail

    ctypedef struct BufferRing:
        uint64_t ring
        uint32_t entries

    uint32_t load_acquire(uint32_t *pointer)
    void store_release(void *pointer, uint32_t value)
    void clear_bits(uint32_t *pointer, uint32_t bits)
    uint32_t poll_mask(uint32_t events)
    int ring_setup(unsigned entries, Params *params)
    int ring_register(int fd, unsigned opcode, void *argument, unsigned count)
    int ring_enter(int fd, unsigned submit, unsigned wait, unsigned flags, WaitArgument *argument)

cdef enum:
    OP_NOP = 0
    OP_POLL_ADD = 6
    OP_ACCEPT = 13
    OP_ASYNC_CANCEL = 14
    OP_READ = 22
    OP_SEND = 26
    OP_RECV = 27
    OP_FTRUNCATE = 55

    SETUP_CQSIZE = 1 << 3
    SETUP_SUBMIT_ALL = 1 << 7
    SETUP_COOP_TASKRUN = 1 << 8
    SETUP_TASKRUN_FLAG = 1 << 9
    SETUP_SINGLE_ISSUER = 1 << 12
    SETUP_DEFER_TASKRUN = 1 << 13
    SETUP_NO_SQARRAY = 1 << 16

    ENTER_GETEVENTS = 1 << 0
    ENTER_EXT_ARG = 1 << 3

    REGISTER_PROBE = 8
    REGISTER_PBUF_RING = 22

    SQ_CQ_OVERFLOW = 1 << 1
    SQ_TASKRUN = 1 << 2

    SQE_BUFFER_SELECT = 1 << 5
    ACCEPT_MULTISHOT = 1 << 0
    RWF_NOWAIT = 1 << 3
    RECV_MULTISHOT = 1 << 1

    CQE_BUFFER = 1 << 0
    CQE_MORE = 1 << 1
    CQE_BUFFER_SHIFT = 16

    OFFSET_SQES = 0x10000000
