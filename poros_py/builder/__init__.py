"""From a program's networks to plans: the worker processes, the cache, and what fails to build."""
