"""The websockets of agents and viewers: translation only."""
