"""Tools: their definition, arguments, keys, results and failures."""
