"""What Metaflow keeps about a run: its steps, their metadata, artifacts and cards, and its datastore."""
