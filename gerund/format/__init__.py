"""The files that Gerund writes."""
