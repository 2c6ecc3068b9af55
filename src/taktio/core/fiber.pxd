cdef class Pause:
    cdef public bint yielded
    cpdef outcome(self)

cdef class Ended:
    cdef readonly object value, error

cpdef bint compiled() noexcept
cpdef bint unshared(Pause pause) noexcept
cpdef running()
cpdef lookup(variable)
cpdef waking()
cpdef wake(host, context, callback, argument)
cpdef resume(scheduler, coroutine, context, error)
