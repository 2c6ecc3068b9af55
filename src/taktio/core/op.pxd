cimport cython

from taktio.core.fiber cimport running, waking
from taktio.core.inline cimport lookup
from taktio.core.token cimport Token


cdef class Host:
    cpdef Token token(self, op)
    cdef suspend(self, op)
    cpdef request_tick(self)
    cpdef bint must_yield(self) except -1
    cdef bint _is_chosen(self) except -1

cdef list _FINDERS
cdef Py_ssize_t _hosted_streak

cdef Host find_host()
@cython.locals(host=Host)
cpdef Host current_host()
@cython.locals(host=Host)
cdef Host _foreign_host()
cpdef void note_hosted_wait() noexcept
@cython.locals(scheduler=Host)
cpdef bint must_yield() except -1

cdef class Op:
    cdef _offer_to(self, handlers)
    cdef _unhandled(self)

cdef class Primitive(Op):
    @cython.locals(scheduler=Host)
    cdef _unhandled(self)

cdef class Submission:
    cdef readonly object op

cdef object _HANDLERS
