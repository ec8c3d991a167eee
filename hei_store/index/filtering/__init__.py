"""Filter columns: for each field, the slots that have each value."""
