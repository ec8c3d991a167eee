"""The engine: arrays in, arrays out. It knows nothing of SQL, text or frameworks."""
