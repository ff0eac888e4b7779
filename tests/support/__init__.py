"""All that test files share. No test file imports another."""
