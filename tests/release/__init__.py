"""What a release wrote and offered, for the tests that hold later versions to it."""
