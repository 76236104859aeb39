"""Importing this module makes `import rsa` find this project even where python-rsa is installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("reliable_source_approximation")))


def main() -> int:
    """Run the `rsa` command."""
    from rsa.verbs import cli

    return cli.main()
