"""The catalogue of cases, as data for the test suites and the docs."""
