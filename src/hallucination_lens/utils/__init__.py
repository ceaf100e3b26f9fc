"""File and table I/O, hashing, and provenance."""
