"""One public function in each file: it checks its options and calls the stages."""
