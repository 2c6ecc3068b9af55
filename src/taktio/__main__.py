"""`python -m taktio` is the `taktio` command."""

from taktio.cli import main

raise SystemExit(main())
