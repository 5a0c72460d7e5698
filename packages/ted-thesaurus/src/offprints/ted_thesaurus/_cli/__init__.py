"""The command `ted-thesaurus`: parse, load, call and report."""
