"""RSA+, our extension of the method to whole, unlabelled scans."""
