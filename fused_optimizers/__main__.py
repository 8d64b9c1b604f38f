"""`python -m fused_optimizers` is the `fused-optimizers` command."""

from .cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
