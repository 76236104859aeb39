"""The five methods that the paper compares RSA with, and batch-norm statistics alone."""
