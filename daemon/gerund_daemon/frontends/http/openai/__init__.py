"""OpenAI's API, under `/v1`; see docs/text-models.md."""
