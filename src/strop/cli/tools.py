"""`strop tools serve`."""

from typing import Annotated

import typer

from strop.cli.options import LOOPBACK, Host, Port

app = typer.Typer(help="Tools on their own.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def serve(
    words: Annotated[
        list[str],
        typer.Argument(metavar="NAME... [KEY=VALUE]...", help="Built-in tools, file.py:name, or a recipe's YAML file."),
    ],
    port: Port = 5000,
    host: Host = LOOPBACK,
) -> None:
    """Serve tools over HTTP, for strop, VerlTool, Search-R1 and SandboxFusion clients."""
    from strop.serving.commands import serve_tools

    names = [word for word in words if "=" not in word]
    overrides = [word for word in words if "=" in word]
    serve_tools(names, overrides, host, port)
