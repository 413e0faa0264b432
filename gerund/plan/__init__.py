"""Turns a lowered graph and shapes into views, streams, events, memory and tasks."""
