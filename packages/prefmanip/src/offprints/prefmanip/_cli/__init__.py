"""The command `prefmanip`: parse, load, call and report."""
