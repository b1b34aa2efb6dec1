"""`python -m counterpoint` is equivalent to the `counterpoint` command."""

import sys

from counterpoint.entrypoints.cli.main import main

sys.exit(main())
