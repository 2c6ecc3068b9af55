cimport cython

from taktio.core.op cimport Host, Op, current_host
from taktio.core.timers cimport Alarm, Sleep
from taktio.core.token cimport Token


cdef class Committer

@cython.final
cdef class Commit(Op):
    cdef Committer _committer
    cdef object rows, jobs, result, error
    cdef Py_ssize_t size
    cdef bint is_synced, is_done
    cdef double since
    cdef Token token

    @cython.locals(token=Token)
    cdef end(self, failure)

@cython.final
cdef class Committer:
    cdef Host _host
    cdef Alarm _alarm
    cdef object _database, _loop, _gathering, _listener, _silent, _listening
    cdef readonly dict _runs
    cdef list _unwritten, _writing, _unsynced, _syncing
    cdef bint _is_blocking

    cdef hand_in(self, Commit commit)
    @cython.locals(token=Token)
    cdef bint _is_idle(self) except -1
    @cython.locals(commit=Commit, size=Py_ssize_t, jobs=Py_ssize_t)
    cdef _write(self)
    @cython.locals(commit=Commit, is_behind=bint)
    cdef _written(self, error)
    @cython.locals(commit=Commit)
    cpdef _synced(self, _, error)
    @cython.locals(commit=Commit)
    cdef list _patient_among(self, list batch, error)

@cython.locals(commit=Commit)
cpdef _apply(db, rows, list batch)
