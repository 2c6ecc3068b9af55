cimport cython

from taktio.backends.job cimport Job
from taktio.ops.primitives cimport Accept, Fsync, Open, Recv, Send


@cython.locals(fd=int, size=Py_ssize_t)
cpdef call_now(Job job, Py_ssize_t most)
cpdef call_on_thread(Job job, Py_ssize_t most, wakeup)
