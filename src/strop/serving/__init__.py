"""strop's HTTP servers: the agent server (`strop serve`), the tool server and the viewer."""
