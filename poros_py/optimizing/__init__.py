"""`poros.optimize`: watches a model run, and puts engines in the largest parts of a copy of it."""
