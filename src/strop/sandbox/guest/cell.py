"""Runs Python source as a script or a notebook's cell. Remote sandboxes get this file's text, so it stands alone."""

import ast
import linecache
import sys
import traceback
import types

FILE = "<code>"


def new_main() -> types.ModuleType:
    """Install an empty module as `__main__`, where pickle, and so multiprocessing, finds what the code defines."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0] = ""
    sys.argv[:] = [FILE]
    vars(main).update(exit=sys.exit, quit=sys.exit)  # the built-in ones would close a kernel's standard input
    return main


def execute(source: str, main: types.ModuleType, echo: bool) -> int:
    """Run the source in `main`, and return its exit status. A traceback shows only the source's own frames and below.

    With `echo`, the value of a last line that is an expression is printed.
    """
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    try:
        tree = ast.parse(source, FILE)
        ends_in_expression = tree.body and isinstance(tree.body[-1], ast.Expr)
        last = tree.body.pop() if echo and ends_in_expression else None
        exec(compile(tree, FILE, "exec"), vars(main))
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), FILE, "eval"), vars(main))
            if value is not None:
                print(value)
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return (end.code or 0) % 256
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames, limit=-8)
        return 1
    return 0
