cimport cython

from taktio.core.fiber cimport lookup
from taktio.hosts.on_asyncio cimport AsyncioHost


@cython.locals(host=AsyncioHost)
cpdef find_host()
