def spawn(
    program: bytes,
    argv: list[bytes],
    env: list[bytes] | None,
    cwd: bytes | None,
    streams: tuple[int, int, int],
) -> int: ...
