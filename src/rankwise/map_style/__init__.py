"""The BatchProvider for map-style data: it opens each epoch's index stream and shards it."""
