from taktio.core.host cimport Host, current_host
from taktio.core.loop cimport Loop
from taktio.core.timers cimport Sleep
from taktio.core.token cimport Token


cdef class Alarm(Token):
    cdef Loop _loop
    cdef object _ring

    cpdef _wake(self)
    cpdef _resume(self)

cdef class timeout:
    cdef Sleep _sleep
    cdef object _scope, _timer, _failure
