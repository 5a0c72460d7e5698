"""Scans, the greedy search and the gate. They return frozen dataclasses and print nothing."""
