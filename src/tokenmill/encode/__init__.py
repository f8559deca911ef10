"""From a batch of documents to ids."""
