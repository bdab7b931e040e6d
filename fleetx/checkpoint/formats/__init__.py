"""One file for each foreign weight format."""
