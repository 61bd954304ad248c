"""Bridges that give a command in a cloud sandbox the streams of a local one. `docs/environments.md` is the manual."""
