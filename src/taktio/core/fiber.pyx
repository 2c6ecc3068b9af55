"""The compiled twin of `fiber.py`, which documents each name."""

from cpython.object cimport PyObject

cdef extern from "Python.h":
    """
    static _Thread_local PyObject *taktio_running, *taktio_waker;

    static inline PyObject *taktio_own(PyObject *new_reference) { return new_reference; }

    /* Cython would record a traceback for the StopIteration that carries each result, which costs
       more than the rest of a round trip. So Pause's iterator slots are filled by hand: am_send
       needs no exception at all (Python 3.11), and tp_iternext needs none for None (3.12 on). */
    static PyObject *taktio_advance(PyObject *, int *);

    static PySendResult taktio_am_send(PyObject *self, PyObject *ignored, PyObject **result) {
        int finished;
        *result = taktio_advance(self, &finished);
        return !*result ? PYGEN_ERROR : finished ? PYGEN_RETURN : PYGEN_NEXT;
    }

    static PyObject *taktio_iternext(PyObject *self) {
        int finished;
        PyObject *result = taktio_advance(self, &finished);
        if (!result || !finished) return result;
        if (result != Py_None) {
            PyObject *stop = PyObject_CallOneArg(PyExc_StopIteration, result);
            if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
            Py_XDECREF(stop);
        }
        Py_DECREF(result);
        return NULL;
    }

    static void taktio_fill_slots(PyObject *type) {
        static PyAsyncMethods methods = {.am_send = taktio_am_send};
        ((PyTypeObject *)type)->tp_as_async = &methods;
        ((PyTypeObject *)type)->tp_iternext = taktio_iternext;
    }

    static PyObject *taktio_same_instance(
        PyObject *type, PyObject *const *args, size_t count, PyObject *names
    ) {
        static PyObject *instance;
        if (PyVectorcall_NARGS(count) || names)
            return PyErr_Format(PyExc_TypeError, "%s() takes no arguments", ((PyTypeObject *)type)->tp_name);
        if (!instance || Py_TYPE(instance) != (PyTypeObject *)type)
            Py_XSETREF(instance, PyObject_CallMethod(type, "__new__", "O", type));
        return Py_XNewRef(instance);
    }

    /* What `type.__call__` does, but lending the arguments in a tuple that is kept for the next call. */
    static PyObject *taktio_new_instance(
        PyObject *type, PyObject *const *args, size_t flags, PyObject *names
    ) {
        static PyObject *spares[4];
        Py_ssize_t index, count = PyVectorcall_NARGS(flags);
        if (names || count < 1 || count > 3) {
            PyObject *call = PyObject_GetAttrString(type, "__call__");
            PyObject *result = call ? PyObject_Vectorcall(call, args, flags, names) : NULL;
            Py_XDECREF(call);
            return result;
        }
        PyObject *lent = spares[count] ? spares[count] : PyTuple_New(count);
        if (!lent) return NULL;
        spares[count] = NULL;  /* An argument's `__index__` may come back here. */
        PyObject_GC_UnTrack(lent);
        for (index = 0; index < count; index++) PyTuple_SET_ITEM(lent, index, args[index]);
        PyObject *self = ((PyTypeObject *)type)->tp_new((PyTypeObject *)type, lent, NULL);
        if (self && ((PyTypeObject *)type)->tp_init(self, lent, NULL) < 0) Py_CLEAR(self);
        for (index = 0; index < count; index++) PyTuple_SET_ITEM(lent, index, NULL);
        Py_XSETREF(spares[count], lent);
        return self;
    }

    #define taktio_share_instance(type) (((PyTypeObject *)(type))->tp_vectorcall = taktio_same_instance)
    #define taktio_build_quickly(type) (((PyTypeObject *)(type))->tp_vectorcall = taktio_new_instance)
    """
    void taktio_share_instance(object cls)
    void taktio_build_quickly(object cls)
    PyObject *taktio_running
    PyObject *taktio_waker
    object taktio_own(PyObject *new_reference)
    ctypedef enum PySendResult: PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    PySendResult PyIter_Send(object coroutine, object value, PyObject **result)
    PyObject *PyObject_CallOneArg(object function, object argument)
    PyObject *PyObject_CallMethod(object target, const char *name, const char *format, ...)
    void taktio_fill_slots(object cls)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1


cdef class Pause:
    cdef _result(self):
        raise NotImplementedError

    def __iter__(self):
        return self


cdef object advance "taktio_advance"(object pause, int *finished):
    finished[0] = (<Pause>pause).yielded
    if finished[0]:
        return (<Pause>pause)._result()
    (<Pause>pause).yielded = True
    return pause


taktio_fill_slots(Pause)


cdef class Ended:
    def __init__(self, value, error):
        self.value = value
        self.error = error


def share_instance(cls):
    taktio_share_instance(cls)


def build_quickly(*classes):
    for cls in classes:
        taktio_build_quickly(cls)


cpdef running():
    if taktio_running != NULL:
        return <object>taktio_running


def forget():
    global taktio_running, taktio_waker
    taktio_running = taktio_waker = NULL


cpdef waking():
    if taktio_waker != NULL:
        return <object>taktio_waker


cpdef wake(host, context, callback, argument):
    global taktio_waker
    cdef PyObject *outer = taktio_waker
    PyContext_Enter(context)
    taktio_waker = <PyObject *>host
    cdef PyObject *result = PyObject_CallOneArg(callback, argument)
    taktio_waker = outer
    PyContext_Exit(context)
    return taktio_own(result)


cpdef resume(scheduler, coroutine, context, error):
    global taktio_running
    cdef PyObject *outer = taktio_running
    cdef PyObject *result = NULL
    cdef PySendResult how = PYGEN_ERROR
    PyContext_Enter(context)
    taktio_running = <PyObject *>scheduler
    if error is None:
        how = PyIter_Send(coroutine, None, &result)
    else:
        result = PyObject_CallMethod(coroutine, "throw", "(O)", <PyObject *>error)
        how = PYGEN_ERROR if result == NULL else PYGEN_NEXT
    taktio_running = outer
    PyContext_Exit(context)
    if how == PYGEN_ERROR:
        return caught()
    return taktio_own(result) if how == PYGEN_NEXT else Ended(taktio_own(result), None)


cdef Ended caught():
    """Kept apart, because even a `try` block that catches nothing has a cost."""
    try:
        taktio_own(NULL)
    except StopIteration as stop:
        return Ended(stop.value, None)
    except BaseException as failure:
        return Ended(None, failure)
