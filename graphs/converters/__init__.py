"""Converters with planted bugs, for the tests of `check` and `check_converter`."""
