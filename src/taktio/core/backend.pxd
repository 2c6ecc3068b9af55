cimport cython

from taktio.core.token cimport Token


@cython.no_gc
cdef class Completion:
    cdef readonly Token token
    cdef readonly object value, error
    cdef readonly bint more

cdef class Backend:
    cpdef submit(self, Token token)
    cpdef poll(self, timeout)
    cdef _poll_for(self, loop, timeout)
    cpdef cancel(self, Token token)
    cpdef patience(self)
    cpdef double monotonic(self) except? -1
