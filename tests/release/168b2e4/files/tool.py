async def peek() -> str:
    """Look."""
    return "B"
