"""The event loop's tick, its callbacks and timers, and the methods that futures call on it.

A tick submits, waits in the ring, and then runs, in this order: streams' protocols, tasks whose taktio
operations have completed, and callbacks. Protocols go first, so that no callback can pause or detach a
socket between the kernel's reading it and the delivery of those bytes.

In debug mode asyncio's own handles are used, for the tracebacks that they record.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport write

from taktio.core.inline cimport put
from taktio.core.loop cimport Proactor
from taktio.core.timers cimport Timers
from taktio.core.token cimport Token
from taktio.hosts.eventloop.streams cimport Streams
from taktio.hosts.on_asyncio cimport AsyncioHost

import asyncio
from threading import get_ident

from taktio.core.loop import LONGEST_WAIT_SECONDS

cdef extern from "Python.h":
    """
    /* Cython would pack `*args` and `context=` into a tuple and a dict, which costs as much as the rest
       of scheduling a callback. */
    static PyObject *taktio_fast_method(PyObject *type, const char *name, const char *doc, void *function) {
        PyMethodDef *method = PyMem_RawMalloc(sizeof(PyMethodDef));
        if (!method) return PyErr_NoMemory();
        *method = (PyMethodDef){name, (PyCFunction)function, METH_FASTCALL | METH_KEYWORDS, doc};
        PyObject *descriptor = PyDescr_NewMethod((PyTypeObject *)type, method);
        if (descriptor && PyDict_SetItemString(((PyTypeObject *)type)->tp_dict, name, descriptor) < 0)
            Py_CLEAR(descriptor);
        PyType_Modified((PyTypeObject *)type);
        return descriptor;
    }
    """
    object taktio_fast_method(object cls, const char *name, const char *doc, void *function)
    object PyContext_CopyCurrent()
    bint PyContext_CheckExact(object context)
    int PyContext_Enter(object context)
    int PyContext_Exit(object context)
    object PyObject_Call(object function, object arguments, object keywords)
    PyObject *call_unchecked "PyObject_Vectorcall"(object, PyObject **arguments, size_t count, PyObject *)
    const size_t ARGUMENTS_OFFSET "PY_VECTORCALL_ARGUMENTS_OFFSET"
    object take_result "(PyObject *)"(PyObject *new_reference)
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *names)

cdef enum:
    CANCELLED = -1

cdef object Future = asyncio.Future, Task = asyncio.Task
cdef double LONGEST_WAIT = LONGEST_WAIT_SECONDS


cdef inline double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return (time.tv_sec * 1000000000LL + time.tv_nsec) / 1e9  # Rounded as `time.monotonic` does.


@cython.freelist(256)
cdef class Callback:
    """What `call_soon` gives, with the methods of `asyncio.Handle`."""

    cdef readonly object _callback  # None once it is cancelled.
    cdef object context
    cdef object first, second  # The arguments. If there are more, `first` is a tuple of them all.
    cdef Py_ssize_t count  # Of arguments, or CANCELLED.
    cdef object __weakref__

    @property
    def _args(self):
        return (self.first, self.second)[:self.count] if 0 <= self.count <= 2 else self.first

    cpdef cancel(self):
        self._callback = self.first = self.second = None
        self.count = CANCELLED

    def cancelled(self):
        return self.count == CANCELLED

    def get_context(self):
        return self.context

    def __repr__(self):
        return f"<Handle {_describe(self)}>"


@cython.final
cdef class TimedCallback(Callback):
    """What `call_later` gives, with the methods of `asyncio.TimerHandle`."""

    cdef double deadline
    cdef Ticker ticker
    cdef Token timer

    _source_traceback = None  # asyncio's `call_later`, which takes the unusual calls, looks at it.

    cpdef cancel(self):
        self.ticker._drop_timer(self.timer)
        Callback.cancel(self)

    def when(self):
        return self.deadline

    def __lt__(self, TimedCallback other not None):
        return self.deadline < other.deadline

    def __le__(self, TimedCallback other not None):
        return self.deadline <= other.deadline

    def __hash__(self):
        return id(self) >> 4

    def __repr__(self):
        return f"<TimerHandle when={self.deadline} {_describe(self)}>"


def _call(Callback callback):
    callback.context.run(callback._callback, *callback._args)


def _describe(callback):
    if callback.cancelled():
        return "cancelled"
    return asyncio.format_helpers._format_callback_source(callback._callback, callback._args)


@cython.final
cdef class RingHost(AsyncioHost):
    """The host of an event loop that turns the proactor itself, and so needs no telling when to."""

    def __init__(self, event_loop, Proactor loop):
        self.event_loop, self.loop = event_loop, loop
        self._done = Future(loop=event_loop)
        self._done.set_result(None)
        self._thread = get_ident()
        self._fd = -1

    def raise_soon(self, error, *, in_taktio):
        if in_taktio or isinstance(error, (KeyboardInterrupt, SystemExit)) or asyncio.current_task():
            return AsyncioHost.raise_soon(self, error, in_taktio=in_taktio)
        return False  # Out of the wait, as with asyncio's loop. The next run reaps what it had brought.

    cpdef request_tick(self):
        pass

    cpdef bint attached(self):
        return True


cdef class Ticker:
    """The compiled base of the event loop. Its public fields stand in for those of asyncio's."""

    cdef public bint _debug, _closed, _stopping
    cdef public Streams _streams
    cdef readonly Proactor _taktio_proactor  # None unless it is running.
    cdef RingHost host
    cdef list ready
    cdef Timers timers
    cdef dict own_keywords
    cdef int wakeup_fd
    cdef bint asleep

    def __cinit__(self):
        self.ready = []
        self.timers = Timers()
        self.own_keywords = {"loop": self}

    @property
    def _ready(self):
        return self.ready

    @_ready.setter
    def _ready(self, handles):
        self.ready = list(handles)

    def get_debug(self):
        return self._debug

    def is_closed(self):
        return self._closed

    def time(self):
        return now()

    def create_future(self):
        return PyObject_Call(Future, (), self.own_keywords or {"loop": self})

    def create_task(self, coro, **options):
        if self._debug or self._closed or self._task_factory is not None or "loop" in options:
            return super(Ticker, self).create_task(coro, **options)
        options["loop"] = self
        return PyObject_Call(Task, (coro,), options)

    def _attach(self, RingHost host):
        self.host, self._taktio_proactor = host, host.loop
        self.wakeup_fd = host.loop.backend.wakeup_fd()

    def _detach(self):
        self.host.ticking = self.asleep = False
        self.host = self._taktio_proactor = None

    def _disown(self):
        """In a forked child, the held writes and the descriptor that wakes the loop are the parent's."""
        self.asleep = False
        self._streams.forget()

    def _forget(self):
        """Let go of the timers of a closed loop, and of the loop itself."""
        for _, _, timer in self.timers.heap:
            (<Token>timer).settled = True
            (<Token>timer).value = None
        self.timers = Timers()
        self.own_keywords = None

    cpdef _write_to_self(self):
        """End the wait in the ring, from another thread or a signal's handler."""
        if self.asleep:
            self.asleep = False
            write(self.wakeup_fd, b"\0", 1)

    cpdef Token _set_timer(self, double deadline, handle):
        cdef Token timer = Token.__new__(Token)
        timer.value = handle
        self.timers.add(deadline if deadline == deadline else 0, timer)  # A NaN would disorder the heap.
        return timer

    cpdef _drop_timer(self, Token timer):
        if not timer.settled:
            timer.settled = True
            timer.value = None
            self.timers.dropped()

    def _exchange(self, timeout):
        """The kernel's half of a tick alone."""
        self.exchange(timeout)

    cdef inline exchange(self, timeout):
        cdef Proactor proactor = self._taktio_proactor
        if proactor.failed is None:
            proactor.collect(timeout)
        if proactor.failed is not None:
            raise proactor.failed
        self._streams.settle()

    def _run_once(self):
        """Tick until the loop is stopped, where asyncio's ticks once."""
        if self.host is None:
            raise RuntimeError("this event loop is not running; turn it with run_forever()")
        self.tick()
        while not self._stopping:
            self.tick()

    cdef tick(self):
        cdef Streams streams = self._streams
        cdef Token timer
        cdef double time
        self.host.ticking = not self._debug  # In debug mode every task is woken by a callback, and timed.
        if self._taktio_proactor.backend.closed:
            self.exchange(0)  # Which raises the reason.
        streams.submit()
        if (
            self.ready or self._taktio_proactor.ready or self._stopping
            or streams.due or streams.changed or streams.selector_ready
        ):
            self.exchange(0)
        else:
            self.sleep()
        streams.holding = not streams.sending
        if streams.due:
            streams.deliver(self._attend_timed if self._debug else None)
        if streams.selector_ready:
            streams.selector_ready = False
            self._process_events(self._selector.select(0))
        if self.timers.live:
            time = now()
            while (timer := self.timers.pop_due(time)) is not None:
                timer.settled = True
                self.ready.append(timer.value)
                timer.value = None
        if self._taktio_proactor.ready:
            self._taktio_proactor.run_ready()
        if self.ready:
            self.run_callbacks()

    cdef inline sleep(self):
        self.asleep = True  # First, so that a callback is either seen below or ends the wait.
        try:
            PyErr_CheckSignals()
            if self.ready or self._stopping or self._streams.changed:
                self.exchange(0)
            elif self.timers.live:
                self.exchange(min(max(self.timers.earliest() - now(), 0), LONGEST_WAIT))
            else:
                self.exchange(None)
        finally:
            self.asleep = False

    cdef inline run_callbacks(self):
        cdef Py_ssize_t index = 0
        cdef list batch = self.ready
        self.ready = []
        try:
            for index in range(len(batch)):
                handle = batch[index]
                put(batch, index, None)
                if type(handle) is Callback or type(handle) is TimedCallback:
                    self.run(<Callback>handle)
                elif handle._cancelled:
                    pass
                elif self._debug:
                    self._run_timed(handle)
                else:
                    handle._run()
        except BaseException:
            self.ready[:0] = batch[index + 1:]
            raise

    cdef inline int run(self, Callback callback) except -1:
        cdef PyObject *result = NULL
        cdef PyObject *stack[3]
        function, first, second = callback._callback, callback.first, callback.second  # It may be cancelled.
        if callback.count == CANCELLED:
            return 0
        if callback.count > 2 or not PyContext_CheckExact(callback.context):
            stack[0] = <PyObject *>callback
            result = call_unchecked(_call, stack, 1, NULL)
        elif PyContext_Enter(callback.context) == 0:
            stack[1], stack[2] = <PyObject *>first, <PyObject *>second
            result = call_unchecked(function, stack + 1, callback.count | ARGUMENTS_OFFSET, NULL)
            PyContext_Exit(callback.context)
        if result == NULL:
            self.report_failure(callback)
        Py_XDECREF(result)
        return 0

    cdef report_failure(self, Callback callback):
        """Kept apart, because even a `try` block that catches nothing has a cost."""
        try:
            take_result(NULL)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            message = f"Exception in callback {_describe(callback)}"
            self.call_exception_handler({"message": message, "exception": error, "handle": callback})


cdef inline bint fill(Callback callback, PyObject **given, Py_ssize_t count, PyObject *names) except -1:
    """Take `(callback, *args, context=None)`. False if the call has any other form."""
    cdef Py_ssize_t index
    context = None
    if count < 1:
        return False
    if names != NULL:
        if len(<tuple>names) != 1 or <str>(<tuple>names)[0] != "context":
            return False
        context = <object>given[count]
    callback.context = PyContext_CopyCurrent() if context is None else context
    callback._callback = <object>given[0]
    callback.count = count - 1
    if count > 3:
        callback.first = tuple([<object>given[index] for index in range(1, count)])
    elif count > 1:
        callback.first = <object>given[1]
        if count > 2:
            callback.second = <object>given[2]
    return True


# Each of these leaves debug mode, a closed loop and unusual calls to the next class's method of its name.

cdef call_soon(Ticker self, PyObject **given, Py_ssize_t count, PyObject *names):
    cdef Callback callback = Callback.__new__(Callback)
    if self._debug or self._closed or not fill(callback, given, count, names):
        return PyObject_Vectorcall(super(Ticker, self).call_soon, given, count, names)
    self.ready.append(callback)
    return callback


cdef call_soon_threadsafe(Ticker self, PyObject **given, Py_ssize_t count, PyObject *names):
    if self._debug:
        return PyObject_Vectorcall(super(Ticker, self).call_soon_threadsafe, given, count, names)
    callback = call_soon(self, given, count, names)
    self._write_to_self()
    return callback


cdef call_at(Ticker self, PyObject **given, Py_ssize_t count, PyObject *names):
    callback = schedule(self, 0, given, count, names)
    return callback or PyObject_Vectorcall(super(Ticker, self).call_at, given, count, names)


cdef call_later(Ticker self, PyObject **given, Py_ssize_t count, PyObject *names):
    callback = schedule(self, now(), given, count, names)
    return callback or PyObject_Vectorcall(super(Ticker, self).call_later, given, count, names)


cdef TimedCallback schedule(Ticker self, double origin, PyObject **given, Py_ssize_t count, PyObject *names):
    cdef TimedCallback callback = TimedCallback.__new__(TimedCallback)
    if self._debug or self._closed or not fill(callback, given + 1, count - 1, names):
        return None
    if <object>given[0] is None:
        return None
    callback.deadline = origin + <double><object>given[0]
    callback.ticker = self
    callback.timer = self._set_timer(callback.deadline, callback)
    return callback


taktio_fast_method(
    Ticker, "call_soon", "call_soon($self, callback, *args, context=None)\n--\n\n", <void *>call_soon
)
taktio_fast_method(
    Ticker,
    "call_soon_threadsafe",
    "call_soon_threadsafe($self, callback, *args, context=None)\n--\n\n",
    <void *>call_soon_threadsafe,
)
taktio_fast_method(
    Ticker, "call_at", "call_at($self, when, callback, *args, context=None)\n--\n\n", <void *>call_at
)
taktio_fast_method(
    Ticker,
    "call_later",
    "call_later($self, delay, callback, *args, context=None)\n--\n\n",
    <void *>call_later,
)
