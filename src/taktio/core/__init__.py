"""Operations, tokens, scheduling and cancellation. Nothing here does I/O or reads a clock."""
