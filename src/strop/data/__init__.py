"""Datasets: reads rows from files, the hub or functions, turns them into tasks, and orders them for training."""
