"""What a search does with ranked rows, written once for both frameworks."""
