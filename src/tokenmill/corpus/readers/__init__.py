"""One reader for each format. Each turns its input into chunks of valid UTF-8 documents."""
