"""The backend that keeps a collection in one SQLite file, or in memory."""
