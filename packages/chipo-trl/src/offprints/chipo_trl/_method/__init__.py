"""The algorithms that need no trainer. They return frozen dataclasses and print nothing."""
