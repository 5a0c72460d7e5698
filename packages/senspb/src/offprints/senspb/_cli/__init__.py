"""The command `senspb`: parse, load, call and report."""
