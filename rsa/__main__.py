"""`python -m rsa`, which is also how `accelerate launch` and `torchrun` start the command."""

import sys

from rsa.verbs.cli import main

sys.exit(main())
