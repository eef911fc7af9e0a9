"""The `.poros` file. docs/format.md defines it, and every later release must read it."""
