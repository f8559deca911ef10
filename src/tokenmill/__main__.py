"""`python -m tokenmill` is the same as the `tokenmill` command."""

from tokenmill.cli import main

main()
