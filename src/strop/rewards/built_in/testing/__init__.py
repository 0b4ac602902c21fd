"""Runs hidden tests on the policy's code in such a way that the code cannot forge their verdict.

Code that shares a process with its tests can rewrite them, or the verdict. So the tests run in one process, the tester,
and the code in a second, the candidate, which never sees the tests and cannot reach the tester's memory or output.

The text of `bridge.py` and `tester.py` is joined into one script and sent to the sandbox. So they import nothing else
of strop, and must not give the same top-level name to two things.
"""
