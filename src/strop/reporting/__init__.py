"""What a run tells its user: metrics, health warnings, the terminal display and experiment trackers."""
