"""The public functions: each checks its options and drives the stages below."""
