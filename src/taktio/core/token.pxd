from taktio.core.fiber cimport Pause
from taktio.core.inline cimport compiled


cdef class Token(Pause):
    cdef readonly object op, value, error, cancellation
    cdef public object owner, job
    cdef readonly bint settled
    cdef public bint repeats
    cdef bint withdrawn
    cdef Py_ssize_t index
    cdef unsigned long long ticket

    cpdef void _bind(self, op) noexcept
    cpdef settle(self, value, error)
    cpdef interrupt(self, cancellation)
    cdef _result(self)
    cpdef outcome(self)
    cdef inline _take_back(self)
    cpdef _wake(self)
    cpdef _resume(self)
    cpdef _postpone(self)
    cpdef _progress(self, value, error)
    cpdef wait(self)
