"""A support chat for several shops. See README.md."""
