"""What supervisors, agents and the server say to each other. docs/protocol.md describes it."""

VERSION = 1
