"""`strop schema`."""


def schema() -> None:
    """Print the recipe's JSON Schema, with which an editor completes and checks keys."""
    from strop.config.schema import schema_text

    print(schema_text(), end="")
