cimport cython

from taktio.core.fiber cimport lookup, waking
from taktio.hosts.on_asyncio cimport AsyncioHost


cdef object CHOSEN, thread

@cython.locals(host=AsyncioHost)
cpdef find_host()
