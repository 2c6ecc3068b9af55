cimport cython

from taktio.core.scheduler cimport Handle, TaskToken
from taktio.durable.run.machine cimport Machine, encode_outcome
from taktio.durable.run.replay cimport Replay
from taktio.durable.sqlite.commits cimport Commit


@cython.final
cdef class SqliteDriver:
    cdef readonly Machine machine
    cdef readonly object run, committer, wakeup, database, served
    cdef readonly dict inside
    cdef readonly bint is_closing, parks_to_sleep
    cdef object _new_replay, _host, _clock, _time_limit
    cdef bint _wait, _is_served, _has_news
    cdef double _expired
    cdef dict _unsaved, _tasks, _held, _scopes
    cdef list _jobs
    cdef set _doubting, _unbegun

    cpdef changed(self, entry)
    @cython.locals(machine=Machine, token=TaskToken, must_commit=bint)
    cdef bint _admit_queued(self) except -1
    @cython.locals(machine=Machine, queued=dict)
    cdef _launch_queued(self)
    cdef _launch(self, TaskToken token)
    cpdef _perform(self, TaskToken token)
    @cython.locals(machine=Machine)
    cpdef _ended(self, TaskToken token, Handle task)
    cdef _conclude(self, entry, value, error)
