"""The public functions. Each checks its options and calls the stages."""
