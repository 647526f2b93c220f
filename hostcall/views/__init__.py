"""Facts and findings as screens and tables, for every command and page."""
