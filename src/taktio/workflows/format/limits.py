"""The most that a load accepts. docs/workflow-format.md states each of them."""

LOAD_VALUES = 500_000  # in all the files of a load, counted at each use
LOAD_TEXT = 32 << 20  # characters of facets in a load, counted at each use
LOAD_STEPS = 2_000
CALL_DEPTH = 5
FRAGMENT_USES = 512  # in one workflow
LIST_ITEMS = 1_000  # in a list, once parameters are spliced in
CONDITION_CHARS = 4_000
