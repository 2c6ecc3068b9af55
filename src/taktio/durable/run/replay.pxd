cimport cython

from taktio.core.op cimport Submission
from taktio.core.scheduler cimport TaskToken
from taktio.core.stepper cimport Stepper


cdef class WatchfulStepper(Stepper):
    cdef readonly object patched, interruption
    cdef object _ambient

    cpdef tuple run(self)
    cpdef _look_at(self, error)

@cython.final
cdef class Replay:
    cdef readonly object run_id, codec, format, fresh, withdrawn
    cdef readonly dict open, barred
    cdef readonly Py_ssize_t followed
    cdef public Py_ssize_t turn, recorded
    cdef public object patches, on_patch
    cdef WatchfulStepper _stepper
    cdef Py_ssize_t _asked
    cdef bint _has_denials, _interruptible
    cdef object _inherited, _call, _displaced, _reworded
    cdef dict _ahead, _raised
    cdef list _turns, _stranded
    cdef object __weakref__

    @cython.locals(token=TaskToken)
    cpdef settle(self, entry, original=*)
    cpdef pass_context(self, TaskToken token)
    @cython.locals(stepper=WatchfulStepper, token=TaskToken, asked=list, withdrawn=list, again=bint)
    cdef _advance(self)
    cdef _number(self, TaskToken token, kind, label, digest, idempotent)
    cdef _settle_recorded(self)

cdef bint _is_own(variable) except -1
