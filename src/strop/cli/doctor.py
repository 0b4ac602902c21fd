"""`strop doctor`."""

import json

from strop.cli.options import AsJson, prints_to_stderr


def doctor(as_json: AsJson = False) -> None:
    """Try the fast paths, the sandbox and the optional parts on this machine, and print the cure for what fails."""
    from strop.doctor.report import as_text, examine

    with prints_to_stderr():
        report = examine()
    print(json.dumps(report) if as_json else as_text(report))
