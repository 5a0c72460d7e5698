"""The command `geffect`: parse, load, call and report."""
