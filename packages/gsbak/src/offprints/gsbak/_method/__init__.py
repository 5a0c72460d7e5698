"""The attack: the two presets' searches, and the count of their queries."""
