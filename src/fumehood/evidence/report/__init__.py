"""One HTML page about one log: digest.py reads it, page.py and its parts say it, markup.py escapes it."""
