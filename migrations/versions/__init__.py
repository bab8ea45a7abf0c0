"""The migrations, one module for each format of the journal."""
