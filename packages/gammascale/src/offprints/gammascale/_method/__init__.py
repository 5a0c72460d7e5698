"""Sweeps, traces and measurements. They return frozen dataclasses and print nothing."""
