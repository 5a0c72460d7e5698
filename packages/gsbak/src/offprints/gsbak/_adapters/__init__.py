"""Load a classifier, and query it as a black box."""
