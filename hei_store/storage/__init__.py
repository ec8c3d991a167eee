"""All SQL: the file, its tables, and its transactions."""
