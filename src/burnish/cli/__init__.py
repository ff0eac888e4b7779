"""Commands, and the translation of errors into messages and exit codes."""
