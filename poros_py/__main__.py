"""`python -m poros_py` is the `poros` command."""

from poros_py.cli import main

if __name__ == "__main__":
    main()
