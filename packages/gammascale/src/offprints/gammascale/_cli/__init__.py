"""The command `gammascale`: parse, load, call and report."""
