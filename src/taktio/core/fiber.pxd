cdef class Pause:
    cdef public bint yielded
    cpdef outcome(self)

cdef class Returned:
    cdef readonly object value

cpdef running()
cpdef lookup(variable)
cpdef call(context, callback, argument)
cpdef resume(scheduler, coroutine, context, error)
