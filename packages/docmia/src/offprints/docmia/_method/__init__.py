"""The audit. It returns frozen dataclasses and prints nothing."""
