"""Reading the user's arrays, batches and loaders without side effects, and detecting overlap and duplicates."""
