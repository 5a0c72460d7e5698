"""The command `mixcpt`: parse, load, call and report."""
