"""`python -m rsa`, which is also how `accelerate launch` and `torchrun` start the command."""

import sys

from rsa.cli import main

sys.exit(main())
