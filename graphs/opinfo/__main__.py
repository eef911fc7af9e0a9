"""Writes the page again: `python -m graphs.opinfo RESULTS...`."""

import argparse

from graphs.opinfo.page import PAGE, render

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="+", help="files that the OpInfo suite's --results wrote")
PAGE.write_text(render(parser.parse_args().results), encoding="utf-8")
