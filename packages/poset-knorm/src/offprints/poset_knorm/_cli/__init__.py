"""The command `poset-knorm`: parse, load, call and report."""
