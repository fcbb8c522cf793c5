"""The steps of `release`: plan, make, validate and publish."""
