"""What tools, rewards and servers build on: an HTTP client and server, SQLite queries and search indexes."""
