"""The pages: translation only."""
