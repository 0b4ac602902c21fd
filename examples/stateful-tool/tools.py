"""A class is a tool with state. Each episode gets an instance of its own, made from the task's row."""


class Basket:
    def __init__(self, task: dict) -> None:
        self.prices = task["prices"]
        self.items: list[str] = []

    # The model sees this method's name, arguments and docstring. If it raises, the model is shown the error.
    def add(self, item: str) -> str:
        """Put one item in the basket, and return the total so far."""
        item = item.strip().lower()
        if item not in self.prices:
            raise ValueError("that is not on the list")
        if item in self.items:
            raise ValueError("that is in the basket already")
        self.items.append(item)
        total = sum(self.prices[name] for name in self.items)
        return f"Total: {total}"
