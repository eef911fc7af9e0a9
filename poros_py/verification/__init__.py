"""Shows that a compiled model agrees with its source, and finds the op when it does not."""
