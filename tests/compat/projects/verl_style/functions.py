from verl.tools.function_tool import function_tool


@function_tool
def price(item: str, counts: list[int]):
    """Price some orders.

    Args:
        item: What is ordered.
        counts: How many, in each order.
    """
    return {"item": item, "total": 2 * sum(counts)}, 0.5
