"""Records runs and writes the page again: `python -m graphs.opinfo [RESULTS...]`."""

import argparse

from graphs.opinfo.page import PAGE, RESULTS, record, render

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="*", help="files that the OpInfo suite's --results wrote")
try:
    record(parser.parse_args().results, RESULTS)
except (OSError, ValueError) as error:
    parser.error(str(error))
PAGE.write_text(render([RESULTS]), encoding="utf-8")
