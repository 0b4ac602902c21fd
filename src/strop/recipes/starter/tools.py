"""A typed function is a tool. The model sees its name, its arguments and its docstring."""

STOCK = {
    "bolts": 343,
    "nails": 706,
    "screws": 657,
    "brushes": 233,
    "ladders": 478,
    "buckets": 718,
    "ropes": 585,
    "gloves": 740,
    "lamps": 694,
    "hinges": 167,
    "drills": 720,
    "saws": 113,
    "pipes": 957,
    "tiles": 580,
    "hooks": 365,
    "chains": 664,
    "valves": 339,
    "clamps": 296,
    "fuses": 834,
    "shovels": 581,
}


def stock(item: str) -> str:
    """Look up how many of an item are in the warehouse."""
    return str(STOCK.get(item.strip().lower(), "no such item"))
