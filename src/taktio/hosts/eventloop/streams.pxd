cimport cython
from libc.stdint cimport uint64_t

from taktio.backends.uring.backend cimport UringBackend
from taktio.backends.uring.ring cimport Requester, Ring, Tag


cdef extern from "outbox.h":
    enum: OUTBOX_ADDED, OUTBOX_JOINED, OUTBOX_DUE

    ctypedef struct Parcel:
        int fd, error, start, end

    ctypedef struct Outbox:
        Parcel *parcels
        char *bytes
        bint tick_has_write

    uint64_t socket_cookie(int fd)
    int parcel_fd(Parcel *parcel)
    void parcel_sent(Parcel *parcel, int result)
    void outbox_init(Outbox *box)
    int outbox_add(Outbox *box, int index, int fd, uint64_t cookie, const char *data, int size, int most)
    void outbox_send(Outbox *box)
    int outbox_claim(Outbox *box)
    void outbox_empty(Outbox *box)
    void outbox_stop_watching(Outbox *box)


@cython.final
cdef class Streams(Requester):
    cdef UringBackend backend  # None unless the event loop is running.
    cdef Ring ring
    cdef Outbox *outbox
    cdef char *scratch
    cdef list changed, due, senders
    cdef readonly Py_ssize_t in_flight
    cdef Py_ssize_t sending
    cdef int selector_fd
    cdef Tag selector_tag
    cdef bint selector_ready, holding, leaving

    cdef Tag enlist(self, Requester requester) except 0
    cpdef submit(self)
    cdef settle(self)
    cpdef flush(self)
    cdef deliver(self, run_timed)
