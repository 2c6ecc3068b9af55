cimport cython

from taktio.backends.job cimport Job
from taktio.backends.system cimport SystemBackend
from taktio.backends.uring.ring cimport Ring, Tag
from taktio.ops.primitives cimport Accept, Fsync, Nop, Open, Read, Ready, Recv, Send, Write


cdef Tag _IGNORED, _MAIL, _SLOT_BITS, _SLOT_MASK, _SERIAL_MASK

cdef class UringBackend(SystemBackend):
    cdef readonly Ring ring
    cdef list _slots, _free
    cdef Tag _serial
    cdef bint _expecting_mail

    cpdef bint backlog(self) except -1
    cpdef start(self, Job job)
    cpdef abort(self, Job job)
    cpdef wait(self, timeout)
    @cython.locals(slot=Tag)
    cdef Tag _occupy(self, Job job) except 0
    @cython.locals(slot=Py_ssize_t)
    cdef _vacate(self, Tag tag)
    @cython.locals(ring=Ring, many=bint)
    cdef _queue(self, Job job, Tag tag)
    @cython.locals(more=bint)
    cdef _complete(self, Job job, int result)
    cdef _received(self, Job job, Py_ssize_t count)
    cdef _deliver(self, Job job, value, bint more)
    cdef _fail(self, Job job, int code)
