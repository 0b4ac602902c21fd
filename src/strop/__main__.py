"""`python -m strop`, which is the same as the `strop` command."""

from strop.cli.main import main

main()
