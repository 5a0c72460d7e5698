"""The command `bmc-trl`: parse, load, call and report."""
