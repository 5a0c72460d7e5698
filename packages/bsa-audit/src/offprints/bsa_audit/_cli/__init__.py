"""The command `bsa-audit`: parse, load, call and report."""
