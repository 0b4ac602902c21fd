"""Search indexes over a corpus, kept on disk: BM25, or dense retrieval with an embedding model."""
