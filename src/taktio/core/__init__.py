"""Operations, tokens, scheduling and cancellation. Nothing here does I/O or reads a clock.

Operations, backends and hosts are compiled against these modules. Layers above them use `lowlevel`.
"""

# Hosts register here. Each function gives the host of the running task, or None if that is not its kind.
host_finders: list = []  # type: ignore[type-arg]  # `import taktio` loads this, and `typing` is slow to load.
