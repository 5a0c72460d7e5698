"""The sequential tests, their bettors and their calibration. They print nothing."""
