"""What the tests of several packages share. It is not installed with any of them."""
