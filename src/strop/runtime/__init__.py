"""From a `Plan` to running parts: `build`, and the launchers that say where each part lives."""
