"""What a person reads: measurements, doubts, pages and tables."""
