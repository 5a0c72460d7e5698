"""The two-branch model of `model.py`: training it, exporting it, and finding poisoned images."""
