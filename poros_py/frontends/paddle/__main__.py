"""Translates a legacy Paddle model to PIR JSON, which needs no Paddle to compile."""

import argparse
import sys
from pathlib import Path

from poros_py.errors import PorosError
from poros_py.frontends.paddle.legacy import convert


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m poros_py.frontends.paddle", description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD.pdmodel")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    paths = parser.parse_args(arguments)
    weights_file = paths.new.with_suffix(".pdiparams")
    if paths.new.suffix != ".json" or paths.new.exists() or weights_file.exists():
        sys.exit(f"give a .json name that is free, and whose .pdiparams is too, not {paths.new}")
    try:
        paths.new.parent.mkdir(parents=True, exist_ok=True)
        convert(paths.old, paths.new)
    except (PorosError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
