cimport cython

from taktio.core.loop cimport Proactor
from taktio.core.op cimport Host, current_host
from taktio.core.timers cimport Sleep
from taktio.core.token cimport Token
from taktio.http.parsing cimport ResponseParser
from taktio.ops.primitives cimport Recv, Send


cdef Py_ssize_t _LEAST_READ_BYTES, _MOST_READ_BYTES, _MULTISHOT_BYTES, _READS_BEFORE_RETRY
cdef object _WAIT
cdef double _NEVER

@cython.final
cdef class TlsLayer:
    cdef readonly object outgoing, session
    cdef readonly bint ended
    cdef object _incoming

    cdef bytes encrypt(self, bytes data)
    @cython.locals(records=list)
    cdef bytes decrypt(self, bytes data)

cdef class Receiver

cdef class _Transfer(Token):
    cdef Receiver receiver

    cpdef _progress(self, value, error)
    cpdef _wake(self)
    cpdef _resume(self)

cdef class Receiver:
    cdef readonly object sock
    cdef readonly list layers
    cdef readonly ResponseParser parser
    cdef public bint must_close
    cdef readonly Recv next_read
    cdef Host _host
    cdef Proactor _loop
    cdef object _thread, _failure
    cdef _Transfer _sending, _receiving, _alarm
    cdef bint _blocks, _hosted, _withdrawn, _repeated, _due
    cdef Py_ssize_t _prompt_reads
    cdef Token _reader
    cdef double _seconds, _deadline, _alarm_at
    cdef Sleep _sleep

    @cython.locals(host=Host)
    cdef send_and_wait(self, bytes request, seconds)
    cdef bint busy(self) noexcept
    cpdef expect(self, ResponseParser parser)
    @cython.locals(layer=TlsLayer)
    cpdef bytes encrypt(self, bytes data)
    @cython.locals(layer=TlsLayer)
    cpdef bytes decrypt(self, bytes data)
    @cython.locals(parser=ResponseParser, status=int, layer=TlsLayer)
    cdef bint _feed(self, bytes data) except -1
    @cython.locals(size=Py_ssize_t)
    cpdef resize_reads(self, Py_ssize_t last)
    cdef bint _attach(self, Host host) except -1
    @cython.locals(token=_Transfer)
    cdef _Transfer _new_transfer(self, op)
    @cython.locals(token=_Transfer, many=bint)
    cdef _arm(self)
    cdef _stop_receiving(self)
    cdef _give_up(self, failure)
    cdef _progressed(self, bytes data)
    cdef _completed(self, _Transfer token)
    @cython.locals(reader=Token)
    cdef _advance(self, token)
    cdef _after_reader(self)
    cdef _extend_deadline(self)
    cdef _set_alarm(self, double seconds)
    @cython.locals(alarm=_Transfer)
    cdef _drop_alarm(self)
