"""Trees as arrays, the sensitivity question, and its pseudo-Boolean encoding and bound."""
