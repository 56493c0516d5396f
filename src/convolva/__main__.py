"""`python -m convolva`, which is also how `torchrun` starts it."""

from convolva.cli import main

main()
