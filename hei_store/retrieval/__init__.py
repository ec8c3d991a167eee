"""What a search does with ranked rows, whether they come from one file or from shards."""
