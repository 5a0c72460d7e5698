"""The G-effect, evaluation and calibration of a model. They need no trainer."""
