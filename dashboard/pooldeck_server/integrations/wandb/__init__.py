"""Serves W&B's client. Its GraphQL requests are told apart by their names, which needs no GraphQL engine."""
