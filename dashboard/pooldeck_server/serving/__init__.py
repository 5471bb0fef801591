"""The server as a process: first start, uvicorn, and the ASGI stack."""
