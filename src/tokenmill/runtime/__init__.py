"""What every stage stands on: compiling, threads, the memory budget, progress and files."""
