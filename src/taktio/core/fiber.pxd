cdef class Pause:
    cdef public bint yielded
    cdef _result(self)

cdef class Ended:
    cdef readonly object value, error

cpdef running()
cpdef waking()
cpdef wake(host, context, callback, argument)
cpdef resume(scheduler, coroutine, context, error)
