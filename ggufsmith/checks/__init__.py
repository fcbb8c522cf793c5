"""The checks that `verify` and `release` run on a file as it is on disk."""
