"""The command `graphnormv2`: parse, load, call and report."""
