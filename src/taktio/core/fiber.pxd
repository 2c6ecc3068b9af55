cdef class Pause:
    cdef public bint yielded
    cdef _result(self)

cdef class Runner:
    cdef suspend(self, op)

cdef class Ended:
    cdef readonly object value, error

cpdef Runner running()
cpdef Runner waking()
cpdef wake(Runner host, context, callback, argument)
cpdef resume(Runner scheduler, coroutine, context, error)
