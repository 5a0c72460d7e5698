"""The command `docmia`: parse, load, call and report."""
